"""Counting n-grams of integer tokens."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from memplan.frontend.onnx.converters import check_choice, converts
from memplan.frontend.operators import indexing, movement
from memplan.frontend.operators.elementwise import map_elements
from memplan.frontend.operators.scalars import FLOAT32, INT64, Scalar, minimum
from memplan.frontend.operators.tensors import (
    Point,
    Tensor,
    create_constant,
    create_full,
    sum_terms,
)


@converts("TfIdfVectorizer")
def _tf_idf(
    x: Tensor,
    *,
    mode: str,
    pool_int64s: Sequence[int],
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    weights: Sequence[float] = (),
) -> Tensor:
    rows = x if x.rank == 2 else movement.reshape(x, [1, *x.shape])
    (batch, _), width, first = rows.shape, max(ngram_indexes) + 1, 0
    counts = create_full([batch, width], Scalar.from_value(0, FLOAT32))
    for length, pool in enumerate(np.split(np.array(pool_int64s, INT64), ngram_counts[1:]), 1):
        grams = pool.reshape(-1, length)
        columns, first = (
            create_constant(ngram_indexes[first : first + len(grams)], INT64),
            first + len(grams),
        )
        if min_gram_length <= length <= max_gram_length and len(grams):
            occurrences = _count_occurrences(
                rows, create_constant(grams), length, max_skip_count * (length > 1)
            )
            counts = indexing.scatter(
                counts,
                occurrences,
                lambda point, c=columns: [point[0], c[point[1]]],
                Scalar.__add__,
            )
    if check_choice(mode, "TF IDF TFIDF", "mode") == "IDF":
        counts = map_elements(lambda count: minimum(count, 1), counts)
    if weights and mode != "TF":
        counts = map_elements(Scalar.__mul__, counts, create_constant(weights, FLOAT32))
    return movement.reshape(counts, [*x.shape[:-1], width])


def _count_occurrences(rows: Tensor, grams: Tensor, length: int, max_skip_count: int) -> Tensor:
    """Counts each n-gram of `grams` in each row, at skip distances up to `max_skip_count`."""
    batch, tokens = rows.shape

    def match_ngram(point: Point, inner: Point) -> Scalar:
        indices = [inner[0] + (inner[1] + 1) * k for k in range(length)]
        candidate = (rows[point[0], minimum(index, tokens - 1)].astype(INT64) for index in indices)
        equalities = (token.eq(grams[point[1], k]) for k, token in enumerate(candidate))
        return reduce(Scalar.__and__, equalities, indices[-1] < tokens).astype(FLOAT32)

    return sum_terms([batch, grams.shape[0]], [tokens, max_skip_count + 1], match_ngram)
