"""The linear operators of `ai.onnx.ml`, which scikit-learn's exporter writes."""

from collections.abc import Callable, Sequence

import numpy as np

from memplan.dialects.arrays import is_float
from memplan.errors import MemplanError
from memplan.frontend.onnx.converters import converts, lookup_choice
from memplan.frontend.onnx.ops.reductions import REDUCERS
from memplan.frontend.operators import activations, indexing, movement, normalisation, reduction
from memplan.frontend.operators.contraction import matmul
from memplan.frontend.operators.elementwise import broadcast_to, cast, map_elements
from memplan.frontend.operators.scalars import FLOAT32, INT64, Scalar
from memplan.frontend.operators.sizes import unify_sizes
from memplan.frontend.operators.tensors import Tensor, create_constant

_TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "NONE": lambda scores: scores,
    "LOGISTIC": lambda scores: map_elements(activations.sigmoid, scores),
    "SOFTMAX": lambda scores: normalisation.softmax(scores, [1]),
}


@converts("ai.onnx.ml.Scaler")
def _scaler(x: Tensor, *, offset: Sequence[float], scale: Sequence[float]) -> Tensor:
    parameters = (
        broadcast_to(create_constant(values, FLOAT32), x.shape) for values in (offset, scale)
    )
    return map_elements(
        lambda element, center, factor: (element - center) * factor, cast(x, FLOAT32), *parameters
    )


@converts("ai.onnx.ml.Binarizer")
def _binarizer(x: Tensor, *, threshold: float) -> Tensor:
    real = x if is_float(x.dtype) else cast(x, np.float64)
    return map_elements(lambda element: (element > threshold).astype(x.dtype), real)


@converts("ai.onnx.ml.Normalizer")
def _normalizer(x: Tensor, *, norm: str) -> Tensor:
    rows, kind = (
        cast(x, FLOAT32),
        lookup_choice({"MAX": "Max", "L1": "L1", "L2": "L2"}, norm, "norm"),
    )
    return normalisation.divide_by_norm(rows, REDUCERS[kind](rows, [x.rank - 1]))


def _compute_linear_scores(
    x: Tensor, column_count: int, coefficients: Sequence[float], intercepts: Sequence[float]
) -> Tensor:
    rows = cast(x if x.rank > 1 else movement.unsqueeze(x, 0), FLOAT32)
    products = matmul(
        rows, create_constant(np.reshape(coefficients, (column_count, -1)).T, FLOAT32)
    )
    terms = broadcast_to(create_constant(intercepts or 0, FLOAT32), products.shape)
    return map_elements(Scalar.__add__, products, terms)


@converts("ai.onnx.ml.LinearRegressor")
def _regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    targets: int,
    post_transform: str,
    intercepts: Sequence[float] = (),
) -> Tensor:
    transform = lookup_choice(_TRANSFORMS, post_transform, "post_transform")
    return transform(_compute_linear_scores(x, targets, coefficients, intercepts))


@converts("ai.onnx.ml.LinearClassifier")
def _classifier(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float],
    classlabels_ints: Sequence[int],
    post_transform: str,
    multi_class: int,
) -> tuple[Tensor, Tensor]:
    del multi_class  # it only records how the model was trained
    if len(intercepts) != len(classlabels_ints):
        raise MemplanError("expected an intercept for each class")
    scores = _compute_linear_scores(x, len(intercepts), coefficients, intercepts)
    class_indices = movement.reshape(
        reduction.find_extremum_index(scores, 1, largest=True), scores.shape[:1]
    )
    labels = indexing.gather(create_constant(classlabels_ints, INT64), class_indices, 0)
    return labels, lookup_choice(_TRANSFORMS, post_transform, "post_transform")(scores)


@converts("ai.onnx.ml.ArrayFeatureExtractor")
def _feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    x = x if x.rank > 1 else movement.unsqueeze(x, 0)
    return indexing.gather(x, movement.reshape(indices, [indices.element_count]), x.rank - 1)


@converts("ai.onnx.ml.ZipMap")
def _zip_map(
    x: Tensor, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> Tensor:
    """Returns the probability matrix `x` unchanged, instead of a list of dictionaries."""
    unify_sizes(x.shape[-1], len(classlabels_int64s or classlabels_strings), "columns and labels")
    return x
