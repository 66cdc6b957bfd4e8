"""Operators that create tensors, query their shapes and rearrange their elements."""

from collections.abc import Sequence

from memplan import limits
from memplan.analysis.sizes.algebra import AtomFunction
from memplan.analysis.sizes.polynomial import Size
from memplan.errors import MemplanError
from memplan.frontend.onnx.converters import (
    Numbers,
    check_choice,
    converts,
    get_dtype,
    is_present,
    require_constants,
    to_extents,
    to_scalar,
    to_scalars,
    to_signed_sizes,
)
from memplan.frontend.operators import movement
from memplan.frontend.operators.builder import get_builder
from memplan.frontend.operators.elementwise import expand
from memplan.frontend.operators.scalars import (
    FLOAT32,
    FLOAT64,
    INT64,
    Scalar,
    call_math,
    clamp,
    maximum,
    where,
    widen_half,
)
from memplan.frontend.operators.sizes import (
    ceil_divide,
    floor_divide,
    is_derived_from_extents,
    is_nonnegative_extent,
    normalize_axes,
    normalize_axis,
    require,
    to_extent,
    unify_sizes,
)
from memplan.frontend.operators.tensors import (
    Point,
    Tensor,
    compute,
    create_constant,
    create_full,
    create_index_vector,
)

_END_OF_AXIS_THRESHOLD = limits.ARENA_BYTES
"""Exporters encode the end of an axis as a huge index, which no real axis reaches."""

_INVALID_ZERO_MESSAGE = "expected no 0 in the new shape here, where it cannot copy the input's size"


@converts("Identity")
def _identity(x: object) -> object:
    return x


@converts("Constant")
def _constant(
    *,
    value: Tensor | None = None,
    sparse_value: Tensor | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Tensor:
    literals = (
        (value_float, FLOAT32),
        (value_floats, FLOAT32),
        (value_int, INT64),
        (value_ints, INT64),
    )
    candidates = [
        value,
        sparse_value,
        *(create_constant(n, dtype) for n, dtype in literals if n is not None),
    ]
    (result,) = filter(None, candidates)
    return result


@converts("ConstantOfShape")
def _constant_of_shape(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    return create_full(to_extents(shape), value.item() if value else Scalar.from_value(0, FLOAT32))


@converts("EyeLike")
def _eye_like(x: Tensor, *, k: int, dtype: int = 0) -> Tensor:
    result_dtype, (rows, columns) = get_dtype(dtype) if dtype else x.dtype, x.shape
    return compute([rows, columns], lambda point: (point[0] + k).eq(point[1]).astype(result_dtype))


@converts("Range")
def _range(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    first, end, step = (widen_half(operand.item()) for operand in (start, limit, delta))
    if first.is_float:
        stash = max(first.dtype, get_dtype(stash_type))
        first, step = first.astype(stash), step.astype(stash)
        steps = (end.astype(stash) - first).astype(FLOAT64) / step.astype(FLOAT64)
        count = call_math("ceil", steps).astype(INT64)
    else:
        first, end, step = (operand.astype(INT64) for operand in (first, end, step))
        count = _count_steps(first, end, step)
    require(step.ne(0), "expected a step that is not zero")

    def compute_element(point: Point) -> Scalar:
        return (point[0].astype(first.dtype) * step + first).astype(start.dtype)

    return compute([to_extent(maximum(count, 0))], compute_element)


def _count_steps(first: Scalar, end: Scalar, step: Scalar) -> Scalar:
    """Returns the length of `range(first, end, step)`, or a value <= 0 if it is empty."""
    distance, stride = where(step < 0, first - end, end - first), maximum(abs(step), 1)
    return distance if stride.constant_value == 1 else (distance - 1) // stride + 1


@converts("Shape")
def _shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return create_index_vector(x.shape[start:end])


@converts("Size")
def _size(x: Tensor) -> Tensor:
    return create_full([], Scalar.from_value(x.element_count))


@converts("Reshape")
def _reshape(x: Tensor, shape: Numbers, *, allowzero: int = 0) -> Tensor:
    entries = to_scalars(shape)
    # Treating a dimension as a possible 0 or -1 would hide its value from the planner.
    is_dimension = [
        entry.constant_value is None and _is_dimension_expression(entry.to_size())
        for entry in entries
    ]
    for axis, entry in enumerate(() if allowzero else entries):
        input_size = x.shape[axis] if axis < x.rank else None
        if input_size is None:
            require(
                entry.ne(0) | (is_dimension[axis] and Scalar.from_value(x.element_count).eq(0)),
                _INVALID_ZERO_MESSAGE,
            )
        elif not is_dimension[axis]:
            entries[axis] = where(entry.eq(0), input_size, entry)
        elif input_size.divide_exactly(entry.to_size()) is None:
            require(entry.ne(0) | Scalar.from_value(input_size).eq(0), _INVALID_ZERO_MESSAGE)
    is_inferred = [
        Scalar.from_value(False) if flag else e.eq(-1) for flag, e in zip(is_dimension, entries)
    ]
    require(
        sum((flag.astype(INT64) for flag in is_inferred), Scalar.from_value(0)) <= 1,
        "expected one -1 at most",
    )
    explicit_sizes = [to_extent(where(flag, 1, entry)) for flag, entry in zip(is_inferred, entries)]
    if all(flag.constant_value is False for flag in is_inferred):
        return movement.reshape(x, explicit_sizes)
    get_builder().on_size_pair(x.element_count, explicit_count := Size.from_product(explicit_sizes))
    if explicit_count == 0:
        raise MemplanError("expected no -1 beside a size of 0, where it could be any size")
    inferred_size = floor_divide(x.element_count, explicit_count)
    return movement.reshape(
        x,
        [
            to_extent(where(flag, inferred_size, Scalar.from_value(n)))
            for flag, n in zip(is_inferred, explicit_sizes)
        ],
    )


def _is_dimension_expression(size: Size) -> bool:
    """Returns whether `size` is computed from dimensions, with no select of a special value."""
    has_select = any(atom.meaning is AtomFunction.SELECT for atom in size.iter_atoms())
    return is_nonnegative_extent(size) or (is_derived_from_extents(size) and not has_select)


@converts("Flatten")
def _flatten(x: Tensor, *, axis: int) -> Tensor:
    return movement.flatten(x, axis if axis == x.rank else normalize_axis(x.rank, axis))


@converts("Squeeze")
def _squeeze(x: Tensor, axes: Numbers | None = None) -> Tensor:
    if axes is not None and is_present(axes):
        dropped = normalize_axes(x.rank, require_constants(axes, "the axes"))
    else:
        dropped = [axis for axis, size in enumerate(x.shape) if size == 1]
        for size in x.shape:
            if size != 1:
                require(Scalar.from_value(size).ne(1), "expected axes, since a dynamic size is 1")
    for axis in dropped:
        unify_sizes(x.shape[axis], 1, "a size that is squeezed and 1")
    return movement.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@converts("Unsqueeze")
def _unsqueeze(x: Tensor, axes: Numbers) -> Tensor:
    axis_list = require_constants(axes, "the axes")
    rank, input_sizes = x.rank + len(axis_list), iter(x.shape)
    added = normalize_axes(rank, axis_list)
    return movement.reshape(x, [1 if axis in added else next(input_sizes) for axis in range(rank)])


@converts("Transpose")
def _transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return movement.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@converts("Expand")
def _expand(x: Tensor, shape: Tensor) -> Tensor:
    return expand(x, to_extents(shape))


@converts("Tile")
def _tile(x: Tensor, repeats: Tensor) -> Tensor:
    return movement.tile(x, to_extents(repeats))


@converts("Concat")
def _concat(first: Tensor, *others: Tensor, axis: int) -> Tensor:
    return movement.concatenate([first, *others], normalize_axis(first.rank, axis))


@converts("Split")
def _split(
    x: Tensor, split: Numbers | None = None, *, axis: int, outputs: int, num_outputs: int = 0
) -> tuple[Tensor, ...]:
    axis, count = normalize_axis(x.rank, axis), num_outputs or outputs
    if split is not None and is_present(split):
        return tuple(movement.split(x, axis, to_extents(split)))
    axis_size = x.shape[axis]
    chunk_size = ceil_divide(axis_size, count)
    last_size = to_extent(axis_size - chunk_size * (count - 1)) if num_outputs else chunk_size
    return tuple(movement.split(x, axis, [*[chunk_size] * (count - 1), last_size]))


@converts("Slice")
def _slice(
    x: Tensor,
    starts: Numbers,
    ends: Numbers,
    axes: Numbers | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    firsts, lasts = ([index.astype(INT64) for index in to_scalars(side)] for side in (starts, ends))
    strides = [index.astype(INT64) for index in to_scalars(steps or [1] * len(firsts))]
    sliced_axes = normalize_axes(x.rank, require_constants(axes or range(len(firsts)), "the axes"))
    shape, axis_slices = list(x.shape), dict[int, tuple[Scalar, Scalar]]()
    for axis, start, end, step in zip(sliced_axes, firsts, lasts, strides, strict=True):
        require(step.ne(0), "expected a step that is not zero")
        size, is_reversed = x.shape[axis], (step < 0).astype(INT64)
        start = _clamp_slice_index(
            start, size, Scalar.from_value(0), Scalar.from_value(size) - is_reversed
        )
        end = _clamp_slice_index(end, size, -is_reversed, Scalar.from_value(size) - is_reversed)
        step = clamp(step, -(1 << 62), None)
        shape[axis] = to_extent(maximum(_count_steps(start, end, step), 0), size)
        axis_slices[axis] = start, Scalar.from_value(1) if shape[axis] == 1 else step
    if tuple(shape) == x.shape and all(
        step.constant_value == 1 for _, step in axis_slices.values()
    ):
        return x

    def read_element(point: Point) -> Scalar:
        return x[
            [
                i * axis_slices[n][1] + axis_slices[n][0] if n in axis_slices else i
                for n, i in enumerate(point)
            ]
        ]

    return compute(shape, read_element)


def _clamp_slice_index(index: Scalar, size: Size, low: Scalar, high: Scalar) -> Scalar:
    """Adds `size` to a negative `index`, and clamps the result to `low` and `high`."""
    if abs(index.constant_value or 0) >= _END_OF_AXIS_THRESHOLD:
        return high if index.constant_value > 0 else clamp(low, None, high)
    return clamp(where(index < 0, index + size, index), low, high)


@converts("Pad")
def _pad(
    x: Tensor,
    pads: Numbers,
    value: Tensor | float | None = None,
    axes: Tensor | None = None,
    *,
    mode: str,
) -> Tensor:
    padded_axes = (
        normalize_axes(x.rank, require_constants(axes, "the axes")) if axes else range(x.rank)
    )
    pad_amounts = to_signed_sizes(pads)
    if len(pad_amounts) != 2 * len(padded_axes):
        raise MemplanError(f"expected {2 * len(padded_axes)} pads, but got {len(pad_amounts)}")
    sides = (
        dict(zip(padded_axes, side))
        for side in (pad_amounts[: len(padded_axes)], pad_amounts[len(padded_axes) :])
    )
    low, high = (
        [_to_signed_extent(side.get(axis, Size.from_value(0))) for axis in range(x.rank)]
        for side in sides
    )
    if mode != "constant":
        return movement.pad_with_mode(
            x, low, high, check_choice(mode, "constant edge reflect wrap", "mode")
        )
    is_absent = value is None or (isinstance(value, Tensor) and not is_present(value))
    return movement.pad(x, low, high, 0 if is_absent or value is None else to_scalar(value))


def _to_signed_extent(amount: Size) -> Size:
    """Expresses a data-dependent `amount` as the difference of two non-negative extents."""
    if is_derived_from_extents(amount):
        return amount
    return to_extent(maximum(amount, 0)) - to_extent(maximum(-Scalar.from_value(amount), 0))


@converts("DepthToSpace")
def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, depth, height, width), block = x.shape, blocksize
    channels = floor_divide(depth, block * block)
    if check_choice(mode, "DCR CRD", "mode") == "DCR":
        depth_factors, order = [block, block, channels], [0, 3, 4, 1, 5, 2]
    else:
        depth_factors, order = [channels, block, block], [0, 1, 4, 2, 5, 3]
    transposed = movement.transpose(
        movement.reshape(x, [batch, *depth_factors, height, width]), order
    )
    return movement.reshape(transposed, [batch, channels, height * block, width * block])


@converts("SpaceToDepth")
def _space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, *spatial_shape), block = x.shape, blocksize
    height, width = (floor_divide(size, block) for size in spatial_shape)
    order = (
        [0, 3, 5, 1, 2, 4] if check_choice(mode, "DCR CRD", "mode") == "DCR" else [0, 1, 3, 5, 2, 4]
    )
    blocks = movement.reshape(x, [batch, channels, height, block, width, block])
    transposed = movement.transpose(blocks, order)
    return movement.reshape(transposed, [batch, channels * block * block, height, width])


@converts("Trilu")
def _trilu(x: Tensor, k: Tensor | None = None, *, upper: int) -> Tensor:
    diagonal = k.item() if k else Scalar.from_value(0)

    def compute_element(point: Point) -> Scalar:
        diagonal_offset = point[-1] - point[-2]
        return where(
            diagonal_offset >= diagonal if upper else diagonal_offset <= diagonal, x[point], 0
        )

    return compute(x.shape, compute_element)
