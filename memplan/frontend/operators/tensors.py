"""The `Tensor` class, and `compute` and `reduce`, which define a tensor by its elements."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from xdsl.dialects import arith, tensor
from xdsl.dialects.builtin import TensorType
from xdsl.ir import SSAValue

from memplan import limits
from memplan.analysis.nests.expressions import Accumulator, Expression, Gather, Read
from memplan.analysis.nests.indices import Index, make_identity_indices
from memplan.analysis.nests.nest import Nest, Output
from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.sizes.shapes import Quantity
from memplan.dialects.arrays import array_to_attribute
from memplan.errors import MemplanError
from memplan.frontend.model import to_signless
from memplan.frontend.operators.builder import get_builder
from memplan.frontend.operators.scalars import INT64, DType, Operand, Scalar, to_ir_type
from memplan.frontend.operators.sizes import Dimension, Shape
from memplan.passes.shaped_ops import create_shaped_type, to_static_shape

type Point = tuple[Scalar, ...]

MAX_FOLDED_ELEMENTS = 2 * limits.RANK
"""The maximum element count of a tensor that is constant-folded or embedded in the IR.

It is the length of the pads of a tensor of the maximum rank.
"""


@dataclass(eq=False)
class Tensor:
    """A tensor during import: an SSA value, elements that are known at import time, or both."""

    dtype: DType
    shape: Shape
    ssa_value: SSAValue | None = None
    known_elements: NDArray[Any] | None = None
    """The elements, if all are known at import time. An object array contains `Scalar`s."""
    reshape_source: Tensor | None = None
    """The small tensor that this one is a reshape of, if any."""
    emit_logarithm: Callable[[], Tensor] | None = None
    """Emits the logarithm from this tensor's inputs, where that is more accurate than `log`."""

    @staticmethod
    def from_value(value: SSAValue, dtype: DType, shape: Sequence[Dimension]) -> Tensor:
        """Wraps `value`, and declares its `shape` to the size analysis."""
        sizes = tuple(map(Size.from_value, shape))
        for axis, size in enumerate(sizes):
            get_builder().sizes.declare(Quantity(value, axis), size)
        return Tensor(dtype, sizes, value)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def element_count(self) -> Size:
        return Size.from_product(self.shape)

    @property
    def is_small(self) -> bool:
        """Whether the shape is static and has at most `MAX_FOLDED_ELEMENTS` elements."""
        return _is_small(self.shape)

    @property
    def array(self) -> NDArray[Any] | None:
        """The elements as an array, or None unless all are constants."""
        return (
            None
            if self.known_elements is None or self.known_elements.dtype == object
            else self.known_elements
        )

    @property
    def value(self) -> SSAValue:
        """The SSA value. Known elements are emitted on first use."""
        return self.ssa_value or get_builder().get_or_create(self, self._emit_known_elements)

    def _emit_known_elements(self) -> SSAValue:
        assert self.known_elements is not None
        if self.array is not None:
            return get_builder().insert_value(
                arith.ConstantOp(array_to_attribute(to_signless(self.array)))
            )
        elements = [element.emit() for element in self.known_elements.flat]
        type = create_tensor_type(self.dtype, self.shape)
        return get_builder().insert_value(
            tensor.FromElementsOp.create(operands=elements, result_types=[type])
        )

    def __getitem__(self, subscripts: Operand | Sequence[Operand]) -> Scalar:
        """Reads an element. Affine indices must be in bounds; others are checked at run time."""
        point = [
            Scalar.from_value(subscript, INT64)
            for subscript in (subscripts if isinstance(subscripts, Sequence) else [subscripts])
        ]
        if len(point) != self.rank:
            raise MemplanError(f"expected a tensor of rank {len(point)}, but got rank {self.rank}")
        constant_indices: Any = tuple(subscript.constant_value for subscript in point)
        if self.known_elements is not None and None not in constant_indices:
            return Scalar.from_value(self.known_elements.item(constant_indices), self.dtype)
        indices = [subscript.index for subscript in point]
        affine = tuple(index for index in indices if index and _fits_affine_map(index))
        if len(affine) < len(point):
            return Scalar(
                self.dtype,
                Gather(self.value, tuple(subscript.index_expression for subscript in point)),
            )
        return Scalar(self.dtype, Read(self.value, affine))

    def list_elements(self) -> list[Scalar]:
        """Returns the elements of a small static tensor in row-major order."""
        if self.reshape_source is not None and self.known_elements is None:
            return self.reshape_source.list_elements()
        if not self.is_small:
            raise MemplanError(f"expected a static shape of at most {MAX_FOLDED_ELEMENTS} elements")
        return [self[point] for point in _iterate_points(self.shape)]

    def item(self) -> Scalar:
        """Returns the only element. A dynamic element count is checked at run time."""
        if self.element_count.constant not in (1, None):
            raise MemplanError(f"expected a tensor of one element, but got {self.element_count}")
        if self.element_count == 1:
            return self.list_elements()[0]
        get_builder().require(
            Scalar.from_value(self.element_count).eq(1).to_size(),
            "expected a tensor of one element",
        )
        return self[[0] * self.rank]


def _fits_affine_map(index: Index) -> bool:
    return index.fits_operand and not any(
        division.dividend.has_symbols for division in index.divisions
    )


def create_tensor_type(dtype: DType, shape: Sequence[Dimension]) -> Any:
    return create_shaped_type(TensorType, to_ir_type(dtype), *to_static_shape(shape))


def create_constant(values: Any, dtype: DTypeLike | None = None, name: str = "") -> Tensor:
    """Creates a constant tensor. A large one becomes a function parameter called `name`."""
    array = np.asarray(values, dtype)
    ssa_value = get_builder().add_param(array, name) if array.size > MAX_FOLDED_ELEMENTS else None
    return Tensor(array.dtype, tuple(map(Size.from_value, array.shape)), ssa_value, array)


def from_elements(elements: Sequence[Scalar], dtype: DType, shape: Sequence[Dimension]) -> Tensor:
    """Creates a tensor of known elements. Data-dependent ones are emitted now, as opaque sizes."""
    sizes = tuple(map(Size.from_value, shape))
    if all(element.constant_value is not None for element in elements):
        array = np.array([element.payload for element in elements], dtype)
    else:
        array = np.array(
            [e if e.is_known else Scalar(dtype, e.to_size()) for e in elements], object
        )
    return Tensor(dtype, sizes, known_elements=array.reshape(to_static_shape(sizes)))


def create_index_vector(sizes: Iterable[Dimension]) -> Tensor:
    elements = [Scalar.from_value(size, INT64) for size in sizes]
    return from_elements(elements, INT64, [len(elements)])


def create_empty(shape: Sequence[Dimension], dtype: DType) -> Tensor:
    return Tensor.from_value(get_builder().create_empty(shape, to_ir_type(dtype)), dtype, shape)


def create_full(shape: Sequence[Dimension], value: Scalar) -> Tensor:
    return compute(shape, lambda _: value)


def compute(shape: Sequence[Dimension], element: Callable[[Point], Scalar]) -> Tensor:
    """Returns the tensor of `shape` whose element at each point is `element(point)`."""
    sizes = _validate_shape(shape)
    return _try_fold(sizes, (), element) or _emit_elementwise(
        sizes, element(_create_loop_indices(len(sizes)))
    )


def reduce(
    shape: Sequence[Dimension],
    extents: Sequence[Dimension],
    combine: Callable[[Scalar, Scalar], Scalar],
    initial: Operand,
    term: Callable[[Point, Point], Scalar],
) -> Tensor:
    """Returns a tensor of `shape` that is reduced over the loops of `extents`.

    The element at `point` is `initial` combined with `term(point, inner)` for each `inner` point.
    """
    sizes, inner = _validate_shape(shape), _validate_shape(extents)

    def fold_element(outer: Point) -> Scalar:
        accumulator = None
        for point in _iterate_points(inner):
            value = term(outer, point)
            if not value.is_known:
                return value
            accumulator = combine(accumulator or Scalar.from_value(initial, value.dtype), value)
        assert accumulator is not None
        return accumulator

    if folded := _try_fold(sizes, inner, fold_element):
        return folded
    loops = _create_loop_indices(len(sizes) + len(inner))
    value = term(loops[: len(sizes)], loops[len(sizes) :])
    if 0 in (*sizes, *inner):
        return create_full(sizes, Scalar.from_value(initial, value.dtype))
    result = _emit_elementwise(sizes, Scalar.from_value(initial, value.dtype))
    accumulated = combine(Scalar(value.dtype, Accumulator(0)), value)
    return _emit_nest(result, (*sizes, *inner), accumulated.expression)


def sum_terms(
    shape: Sequence[Dimension], extents: Sequence[Dimension], term: Callable[[Point, Point], Scalar]
) -> Tensor:
    """Calls `reduce` with addition and an initial value of zero."""
    return reduce(shape, extents, Scalar.__add__, 0, term)


def replace_item[T](items: Sequence[T], index: int, *new_items: Any) -> tuple[T, ...]:
    """Returns `items` with the item at `index` replaced by `new_items`.

    Without `new_items` the item is deleted: `replace_item(shape, axis)` drops `axis` from `shape`.
    """
    return (*items[:index], *new_items, *items[index + 1 :])


def insert_items[T](items: Sequence[T], index: int, *new_items: Any) -> tuple[T, ...]:
    return (*items[:index], *new_items, *items[index:])


def _validate_shape(shape: Sequence[Dimension]) -> Shape:
    sizes = tuple(map(Size.from_value, shape))
    if len(sizes) > limits.RANK:
        raise MemplanError(f"a tensor has rank {len(sizes)}, and the limit is {limits.RANK}")
    if any((size.constant or 0) < 0 for size in sizes):
        raise MemplanError(f"expected no negative size, but got the shape {list(sizes)}")
    return sizes


def _is_small(shape: Shape) -> bool:
    static_sizes = to_static_shape(shape)
    return (
        min(static_sizes, default=0) >= 0
        and np.prod(static_sizes, dtype=object) <= MAX_FOLDED_ELEMENTS
    )


def _iterate_points(shape: Shape) -> Iterable[Point]:
    if 0 in shape:
        return ()
    return product(
        *([Scalar.from_value(np.int64(i)) for i in range(n)] for n in to_static_shape(shape))
    )


def _create_loop_indices(count: int) -> Point:
    return tuple(Scalar(INT64, index) for index in make_identity_indices(count))


def _try_fold(shape: Shape, inner: Shape, element: Callable[[Point], Scalar]) -> Tensor | None:
    """Evaluates `element` at each point. Returns None if the loops are large or it is not known."""
    if 0 in (*shape, *inner) or not _is_small((*shape, *inner)):
        return None
    elements: list[Scalar] = []
    for point in _iterate_points(shape):
        elements.append(element(point))
        if not elements[-1].is_known:
            return None
    return from_elements(elements, elements[0].dtype, shape)


def _emit_elementwise(shape: Shape, value: Scalar) -> Tensor:
    if 0 in shape and _is_small(shape):
        return from_elements([], value.dtype, shape)
    result = create_empty(shape, value.dtype)
    return result if 0 in shape else _emit_nest(result, shape, value.expression)


def _emit_nest(destination: Tensor, extents: Shape, value: Expression) -> Tensor:
    output = Output(destination.value, make_identity_indices(destination.rank), value)
    return Tensor.from_value(
        get_builder().write(Nest(extents, (output,))), destination.dtype, destination.shape
    )
