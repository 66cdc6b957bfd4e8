"""Resizing, sampling and detection."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial, reduce
from math import inf, isfinite

from memplan.analysis.sizes.polynomial import Size
from memplan.errors import MemplanError
from memplan.frontend.onnx.converters import (
    Numbers,
    check_choice,
    converts,
    is_present,
    lookup_choice,
    to_scalars,
)
from memplan.frontend.onnx.converters import to_extents as dimensions
from memplan.frontend.operators import detection, resize, sampling
from memplan.frontend.operators.scalars import (
    FLOAT32,
    FLOAT64,
    INT64,
    DType,
    Scalar,
    call_math,
    maximum,
    minimum,
    where,
)
from memplan.frontend.operators.sizes import (
    floor_divide,
    normalize_axes,
    require,
    to_extent,
    unify_shapes,
)
from memplan.frontend.operators.tensors import Point, Tensor, compute

_ROUNDINGS: dict[str, Callable[[Scalar], Scalar]] = {
    "round_prefer_floor": lambda coordinate: call_math("ceil", coordinate - 0.5),
    "round_prefer_ceil": lambda coordinate: call_math("floor", coordinate + 0.5),
    "floor": partial(call_math, "floor"),
    "ceil": partial(call_math, "ceil"),
}
_TRANSFORMATIONS = (
    "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric "
    "tf_half_pixel_for_nn tf_crop_and_resize"
)
_MAX_EXACT_DENOMINATOR = 1 << 10


@converts("Upsample")
def _upsample(x: Tensor, scales: Numbers, *, mode: str) -> Tensor:
    return _resize(x, scales, version=10, mode="linear" if mode == "bilinear" else mode)


@converts("Resize")
def _resize(
    x: Tensor,
    roi: Numbers | None = None,
    scales: Numbers | None = None,
    sizes: Tensor | None = None,
    *,
    version: int,
    mode: str,
    coordinate_transformation_mode: str = "asymmetric",
    nearest_mode: str | None = None,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    """Version 10 has no `nearest_mode`: it rounds up when downsampling, and otherwise down."""
    roi, scales = (None, roi) if version == 10 else (roi, scales)
    transformation = check_choice(
        coordinate_transformation_mode, _TRANSFORMATIONS, "coordinate_transformation_mode"
    )
    selected_axes, crops = (
        normalize_axes(x.rank, axes or range(x.rank)),
        transformation == "tf_crop_and_resize",
    )
    input_sizes = [x.shape[axis] for axis in selected_axes]
    if is_present(scales) == is_present(sizes):
        raise MemplanError("expected either scales or sizes")
    if sizes and is_present(sizes):
        targets = _compute_targets_from_sizes(
            input_sizes, dimensions(sizes), keep_aspect_ratio_policy
        )
    else:
        targets = [
            _compute_target_from_scale(n, s.astype(FLOAT64))
            for n, s in zip(input_sizes, to_scalars(scales or ()), strict=True)
        ]
    roi_bounds = (
        to_scalars(roi)
        if crops and roi and is_present(roi)
        else to_scalars([0.0] * len(input_sizes) + [1.0] * len(input_sizes))
    )
    regions = zip(roi_bounds[: len(input_sizes)], roi_bounds[len(input_sizes) :], strict=True)
    is_nearest = check_choice(mode, "nearest linear cubic", "mode") == "nearest"
    resized_axes: dict[int, resize.Axis] = {}
    for axis, size, (output_size, numerator, denominator), region in zip(
        selected_axes, input_sizes, targets, regions, strict=True
    ):
        scale = Scalar.from_value(1.0) if numerator is denominator else numerator / denominator
        is_full_region = [bound.constant_value for bound in region] == [0, 1]
        if output_size != size or scale.constant_value != 1 or not is_full_region:
            # An inexact scale such as 0.6 yields integer coordinates only in single precision.
            is_inexact = is_nearest and is_present(scales) and _get_exact_ratio(scale) is None
            precision = FLOAT32 if is_inexact else FLOAT64
            bounds = [bound.astype(FLOAT64) for bound in region]
            source = partial(
                _transform_coordinate,
                transformation,
                size,
                output_size,
                (numerator, denominator),
                bounds,
                precision,
            )
            resized_axes[axis] = resize.Axis(output_size, source, scale)
    if is_nearest:
        y = resize.resize_nearest(x, resized_axes, partial(_round_position, nearest_mode))
    else:
        y = resize.resize_interpolated(
            x,
            resized_axes,
            check_choice(mode, "linear cubic", "mode"),
            sharpness=cubic_coeff_a,
            antialias=bool(antialias),
            drops_outside=bool(exclude_outside),
        )
    return resize.fill_out_of_bounds(y, x, resized_axes, extrapolation_value) if crops else y


def _round_position(nearest_mode: str | None, position: Scalar, scale: Scalar) -> Scalar:
    if nearest_mode is None:
        return where(scale < 1, call_math("ceil", position), call_math("floor", position))
    return lookup_choice(_ROUNDINGS, nearest_mode, "nearest_mode")(position)


_Target = tuple[Size, Scalar, Scalar]
"""The output size, and the numerator and the denominator of the scale.

Dividing last keeps integer coordinates exact.
"""


def _get_exact_ratio(scale: Scalar) -> Fraction | None:
    """Returns `scale` as a fraction, or None unless it is a constant with a small denominator."""
    if scale.constant_value is None or not isfinite(scale.constant_value):
        return None
    ratio = Fraction(scale.constant_value)
    return ratio if ratio.denominator <= _MAX_EXACT_DENOMINATOR else None


def _compute_target_from_scale(size: Size, scale: Scalar) -> _Target:
    """Returns the target for an axis of `size` that is resized by `scale`.

    The product is rounded to single precision, as in ONNX Runtime: 10 * 0.7 is 7, not 6.
    """
    require((scale > 0) & (scale < inf), "expected scales that are finite and above zero")
    if ratio := _get_exact_ratio(scale):
        return (
            floor_divide(size * ratio.numerator, ratio.denominator),
            scale,
            Scalar.from_value(1.0),
        )
    product = (scale * size).astype(FLOAT32)
    return to_extent(call_math("floor", product).astype(INT64)), scale, Scalar.from_value(1.0)


def _compute_targets_from_sizes(
    input_sizes: Sequence[Size], output_sizes: Sequence[Size], policy: str
) -> list[_Target]:
    def compute_ratio(a: Size, b: Size) -> tuple[Scalar, Scalar]:
        if a == b:
            return (one := Scalar.from_value(1.0)), one
        quotient = b.divide_exactly(a)
        numerator, denominator = (
            (quotient, 1) if quotient is not None and quotient.constant else (b, a)
        )
        return Scalar.from_value(numerator, FLOAT64), Scalar.from_value(denominator, FLOAT64)

    ratios = [compute_ratio(a, b) for a, b in zip(input_sizes, output_sizes, strict=True)]
    policies = {"stretch": None, "not_larger": minimum, "not_smaller": maximum}
    if (pick := lookup_choice(policies, policy, "keep_aspect_ratio_policy")) is None:
        return [(size, *pair) for size, pair in zip(output_sizes, ratios)]
    scale = reduce(pick, (numerator / denominator for numerator, denominator in ratios))
    return [
        (to_extent((scale * size + 0.5).astype(INT64)), scale, Scalar.from_value(1.0))
        for size in input_sizes
    ]


def _transform_coordinate(
    transformation: str,
    input_size: Size,
    output_size: Size,
    scale: tuple[Scalar, Scalar],
    region: Sequence[Scalar],
    precision: DType,
    x: Scalar,
) -> Scalar:
    """Maps the output coordinate `x` to an input coordinate, by the mode `transformation`."""
    numerator, denominator = scale

    def unscale(position: Scalar) -> Scalar:
        return (position * denominator / numerator).astype(precision).astype(FLOAT64)

    is_single, center = Scalar.from_value(output_size) <= 1, unscale(x + 0.5)
    match transformation:
        case "asymmetric":
            return unscale(x)
        case "align_corners":
            return where(is_single, 0, x * (input_size - 1) / (output_size - 1))
        case "pytorch_half_pixel":
            return where(is_single, 0, center - 0.5)
        case "half_pixel_symmetric":
            # A single division keeps a tie between two pixels exact.
            return (
                Scalar.from_value(input_size, FLOAT64) / 2
                + unscale(x + 0.5 - Scalar.from_value(output_size, FLOAT64) / 2)
                - 0.5
            )
        case "tf_crop_and_resize":
            first, last = (bound * (input_size - 1) for bound in region)
            return where(
                is_single, (first + last) / 2, first + x * (last - first) / (output_size - 1)
            )
        case "tf_half_pixel_for_nn":  # It must not shift an axis whose scale is 1 at run time.
            return where(numerator.eq(denominator), x, center)
    return center - 0.5


@converts("GridSample")
def _grid_sample(
    x: Tensor, grid: Tensor, *, mode: str, padding_mode: str, align_corners: int
) -> Tensor:
    kind = check_choice(mode.removeprefix("bi"), "nearest linear cubic", "mode")
    border = check_choice(padding_mode, "zeros border reflection", "padding_mode")
    return sampling.grid_sample(x, grid, kind, border, aligned=bool(align_corners))


@converts("RoiAlign")
def _roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Tensor:
    transformation = check_choice(
        coordinate_transformation_mode, "half_pixel output_half_pixel", "the transformation"
    )
    return detection.roi_align(
        x,
        rois,
        batch_indices,
        (output_height, output_width),
        spatial_scale,
        sampling_ratio,
        half_pixel=transformation == "half_pixel",
        takes_largest=check_choice(mode, "avg max", "mode") == "max",
    )


@converts("MaxRoiPool")
def _max_roi_pool(
    x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float
) -> Tensor:
    return detection.roi_max_pool(x, rois, pooled_shape, spatial_scale)


@converts("NonMaxSuppression")
def _non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_boxes: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int,
) -> Tensor:
    unify_shapes(boxes.shape, [*boxes.shape[:2], 4], "the shape of the boxes and [batch, count, 4]")

    def compute_box_bound(point: Point) -> Scalar:
        a, b = (boxes[*point[:2], point[2] + k] for k in (0, 2))
        if center_point_box:
            return where(point[3].eq(0), a - b / 2, a + b / 2)
        return where(point[3].eq(0), minimum(a, b), maximum(a, b))

    return detection.suppress_non_maximum(
        compute([*boxes.shape[:2], 2, 2], compute_box_bound),
        scores,
        max_boxes.item() if max_boxes else Scalar.from_value(0),
        iou_threshold.item() if iou_threshold else Scalar.from_value(0, FLOAT32),
        score_threshold and score_threshold.item(),
    )
