"""Object detection operators: region-of-interest pooling and non-maximum suppression."""

from collections.abc import Sequence
from functools import reduce as fold

from memplan.analysis.sizes.polynomial import Size
from memplan.frontend.operators.control import IterationResult, emit_while
from memplan.frontend.operators.elementwise import map_elements
from memplan.frontend.operators.indexing import find_nonzero
from memplan.frontend.operators.movement import transpose
from memplan.frontend.operators.reduction import find_extremum_index, reduce_extremum
from memplan.frontend.operators.sampling import coordinate_to_index, list_weighted_neighbors
from memplan.frontend.operators.scalars import (
    INT64,
    Scalar,
    call_math,
    clamp,
    get_limits,
    maximum,
    minimum,
    where,
    widen_half,
)
from memplan.frontend.operators.sizes import min_size, to_extent, unify_shapes
from memplan.frontend.operators.tensors import Point, Tensor, compute, create_empty, reduce


def roi_align(
    x: Tensor,
    regions: Tensor,
    images: Tensor,
    bins: Sequence[int],
    scale: float,
    samples: int,
    *,
    half_pixel: bool,
    takes_largest: bool,
) -> Tensor:
    """Pools bilinear samples of each region of interest into a grid of `bins`.

    A row of `regions` is (left, top, right, bottom), and `images` has its batch index. `samples` is
    the sample count per bin and axis; if it is not positive, a bin has one sample per pixel.
    """
    unify_shapes(regions.shape, [*images.shape, 4], "the shapes of the regions and their images")
    spatial_shape = x.shape[2:]

    def compute_bin_geometry(region: Scalar, axis: int) -> tuple[Scalar, Scalar, Scalar]:
        """Returns the start of `region` along `axis`, the bin length and the samples per bin."""
        first, last = (
            widen_half(regions[region, k - axis]) * scale - half_pixel / 2 for k in (1, 3)
        )
        length = (last - first if half_pixel else clamp(last - first, 1, None)) / bins[axis]
        return (
            first,
            length,
            Scalar.from_value(samples, first.dtype) if samples > 0 else call_math("ceil", length),
        )

    def compute_max_samples(axis: int) -> Size:
        counts = reduce(
            [],
            images.shape,
            maximum,
            0,
            lambda _, point: coordinate_to_index(compute_bin_geometry(point[0], axis)[2]),
        )
        return Size.from_value(samples) if samples > 0 else to_extent(counts.item())

    def sample(point: Point, inner: Point) -> Scalar:
        coordinates, is_valid_sample, inside = [], Scalar.from_value(True), Scalar.from_value(True)
        for axis, (size, bin, sample_index) in enumerate(
            zip(spatial_shape, point[2:], inner, strict=True)
        ):
            first, length, count = compute_bin_geometry(point[0], axis)
            step = sample_index.astype(first.dtype)
            coordinate = first + bin.astype(first.dtype) * length + (step + 0.5) * length / count
            is_valid_sample &= step < count
            inside &= (coordinate >= -1) & (coordinate <= size)
            coordinates.append(clamp(coordinate, 0, size - 1))
        contributions = (
            weight
            * widen_half(
                x[
                    images[point[0]],
                    point[1],
                    *(clamp(i, 0, n - 1) for i, n in zip(neighbor, spatial_shape)),
                ]
            )
            for weight, neighbor in list_weighted_neighbors(coordinates, "linear")
        )
        value = where(inside, fold(combine, contributions), 0)
        return where(is_valid_sample, value, identity)

    def finalize_bin(point: Point) -> Scalar:
        count = fold(
            Scalar.__mul__,
            (clamp(compute_bin_geometry(point[0], axis)[2], 0, None) for axis in (0, 1)),
        )
        value = totals[point] if takes_largest else totals[point] / count
        return where(count > 0, value, 0).astype(x.dtype)

    combine, identity = (maximum, -float("inf")) if takes_largest else (Scalar.__add__, 0)
    shape = [regions.shape[0], x.shape[1], *bins]
    totals = reduce(
        shape, [compute_max_samples(0), compute_max_samples(1)], combine, identity, sample
    )
    return compute(shape, finalize_bin)


def roi_max_pool(x: Tensor, regions: Tensor, bins: Sequence[int], scale: float) -> Tensor:
    """Max-pools each region of interest into a grid of `bins`. An empty bin is zero.

    A row of `regions` is (batch index, left, top, right, bottom).
    """
    unify_shapes(regions.shape, [regions.shape[0], 5], "the shape of the regions and [count, 5]")
    spatial_shape, lowest = x.shape[2:], get_limits(x.dtype)[0]

    def compute_bin_bounds(point: Point, axis: int) -> list[Scalar]:
        edges = (widen_half(regions[point[0], k - axis]) * scale for k in (2, 4))
        first, last = (
            call_math("copysign", call_math("floor", abs(edge) + 0.5), edge) for edge in edges
        )
        length, bin = (
            clamp(last - first + 1, 1, None) / bins[axis],
            point[2 + axis].astype(first.dtype),
        )
        pair = call_math("floor", bin * length), call_math("ceil", (bin + 1) * length)
        return [clamp(coordinate_to_index(bound + first), 0, spatial_shape[axis]) for bound in pair]

    def compute_max_bin_length(axis: int) -> Size:
        def compute_bin_length(_: Point, point: Point) -> Scalar:
            start, stop = compute_bin_bounds((point[0], point[0], point[1], point[1]), axis)
            return stop - start

        lengths = reduce([], [regions.shape[0], bins[axis]], maximum, 0, compute_bin_length)
        return to_extent(lengths.item(), spatial_shape[axis])

    def read_pixel(point: Point, inner: Point) -> Scalar:
        spans = [compute_bin_bounds(point, axis) for axis in (0, 1)]
        position = [clamp(minimum(a + step, b - 1), 0, None) for (a, b), step in zip(spans, inner)]
        is_empty = (spans[0][1] <= spans[0][0]) | (spans[1][1] <= spans[1][0])
        return where(is_empty, 0, x[regions[point[0], 0].astype(INT64), point[1], *position])

    # The extra iteration makes the reduction run even if all bins are empty.
    steps = [compute_max_bin_length(0) + 1, compute_max_bin_length(1) + 1]
    return reduce([regions.shape[0], x.shape[1], *bins], steps, maximum, lowest, read_pixel)


def suppress_non_maximum(
    boxes: Tensor,
    scores: Tensor,
    max_boxes: Scalar,
    iou_threshold: Scalar,
    score_threshold: Scalar | None,
) -> Tensor:
    """Runs greedy non-maximum suppression, selecting at most `max_boxes` per image and class.

    Returns rows of (image, class, box), in descending order of score within a class. `boxes` has
    the layout (image, box, spatial axis, low or high bound).
    """
    unify_shapes(boxes.shape[:2], scores.shape[::2], "the shapes of the boxes and of the scores")
    if 0 in scores.shape:
        return create_empty([0, 3], INT64)

    def compute_area(lengths: Sequence[Scalar]) -> Scalar:
        return clamp(lengths[0], 0, None) * clamp(lengths[1], 0, None)

    def overlaps(image: Scalar, a: Scalar, b: Scalar) -> Scalar:
        box_a, box_b = (
            [[boxes[image, box, k, end] for end in (0, 1)] for k in (0, 1)] for box in (a, b)
        )
        intersection = compute_area(
            [minimum(p[1], q[1]) - maximum(p[0], q[0]) for p, q in zip(box_a, box_b)]
        )
        areas = [compute_area([high - low for low, high in box]) for box in (box_a, box_b)]
        return intersection / (areas[0] + areas[1] - intersection) > iou_threshold

    def has_candidates(candidate_mask: Tensor) -> Scalar:
        return reduce_extremum(candidate_mask, range(3), largest=True).item()

    def select_best_box(_: Scalar, candidate_mask: Tensor) -> IterationResult:
        candidate_scores = map_elements(
            lambda is_candidate, score: where(is_candidate, score, -float("inf")),
            candidate_mask,
            scores,
        )
        best = find_extremum_index(candidate_scores, 2, largest=True)

        def is_retained(point: Point) -> Scalar:
            box = best[*point[:2], 0]
            return candidate_mask[point] & point[2].ne(box) & ~overlaps(point[0], box, point[2])

        selected = compute(
            scores.shape[:2],
            lambda point: where(candidate_mask[*point, best[*point, 0]], best[*point, 0], -1),
        )
        remaining = compute(scores.shape, is_retained)
        return IterationResult([remaining], [selected], has_candidates(remaining))

    candidates = map_elements(lambda score: score > (score_threshold or -float("inf")), scores)
    rounds = min_size(
        to_extent(clamp(max_boxes, 0, scores.shape[2]), scores.shape[2]), scores.shape[2]
    )
    (selected,) = emit_while(
        has_candidates(candidates), Scalar.from_value(rounds), [candidates], select_best_box
    )[1]
    selected = transpose(selected, [1, 2, 0])
    points = find_nonzero(map_elements(lambda box: box >= 0, selected))
    return compute(
        points.shape,
        lambda point: where(
            point[1] < 2, points[point], selected[[points[point[0], k] for k in range(3)]]
        ),
    )
