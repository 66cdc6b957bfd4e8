"""Tests of the validator's box, linear and affine arithmetic against exhaustive enumeration."""

import operator
import random
from itertools import product

import pytest

from memplan.passes.checking.validate_rewrites import boxes, contents, forms
from memplan.passes.checking.validate_rewrites.contents import Piece
from memplan.passes.checking.validate_rewrites.forms import AffineForm
from memplan.passes.checking.validate_rewrites.induction import (
    Horizon,
    get_value_and_slope,
    make_linear,
)


def generate_box(rng):
    ranges = ((rng.randrange(6), rng.randrange(5), rng.choice([1, 1, 2, 3, 7])) for _ in "ij")
    return tuple((first, first + step_count * step, step) for first, step_count, step in ranges)


def list_points(box):
    return [] if box is None else list(product(*(range(a, b + 1, step) for a, b, step in box)))


def test_box_operations_match_set_operations():
    rng = random.Random(0)
    for _ in range(3000):
        a, b = generate_box(rng), generate_box(rng)
        intersection = boxes.intersect_boxes(a, b)
        assert set(list_points(intersection)) == set(list_points(a)) & set(list_points(b))
        assert boxes.contains_box(a, b) == (set(list_points(a)) >= set(list_points(b)))
        assert boxes.count_elements(a) == len(list_points(a))
        if intersection:
            difference = [
                point
                for subbox in boxes.subtract_box(a, intersection)
                for point in list_points(subbox)
            ]
            assert sorted(difference) == sorted(set(list_points(a)) - set(list_points(b)))
        if union := boxes.merge_adjacent_boxes(a, b := (b[0], a[1])):
            assert sorted(list_points(union)) == sorted(list_points(a) + list_points(b))


def test_contents_track_last_write_of_each_element():
    def shift_point(point, shift):
        return tuple(map(operator.add, point, shift))

    def expand_contents(pieces):
        return {
            point: (piece.writer, shift_point(point, piece.shift))
            for subbox, piece in contents.iter_visible_pieces(pieces, ((-20, 50, 1),) * 2)
            if piece.writer
            for point in list_points(subbox)
        }

    rng = random.Random(1)
    for _ in range(150):
        actual, reference = [(), ()], [{}, {}]
        for _ in range(8):
            target, box, offset = rng.randrange(2), generate_box(rng), (rng.randrange(-2, 3), 0)
            if writer := rng.choice(["a", "b", None]):
                actual[target] = contents.write_piece(actual[target], Piece(box, writer, (0, 0)))
                reference[target] |= {point: (writer, point) for point in list_points(box)}
            else:
                actual[target] = contents.copy_box(actual[1 - target], box, actual[target], offset)
                reference[target] |= {
                    shift_point(point, offset): reference[1 - target].get(point)
                    for point in list_points(box)
                }
            assert expand_contents(actual[target]) == {
                index: write for index, write in reference[target].items() if write
            }
            write_pairs = (
                (reference[0].get(index), reference[1].get(shift_point(index, offset)))
                for index in list_points(box)
            )
            differs = any(write and write != actual_write for actual_write, write in write_pairs)
            assert bool(contents.find_mismatch(actual[0], box, actual[1], offset)) == differs


@pytest.mark.parametrize(
    "function",
    [
        *(getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne", "sub", "mul")),
        *(min, max, lambda a, b: a // 4 + b % 3, lambda a, b: -a // -2, lambda a, b: bool(a - b)),
    ],
)
def test_linear_value_is_exact_within_horizon(function):
    for a, slope, b, other_slope in product((-7, 0, 5), range(-4, 5), (-7, 1, 5, 6), (0, 1, -3)):
        horizon = Horizon(30)
        value, rate = get_value_and_slope(
            function(make_linear(a, slope, horizon), make_linear(b, other_slope, horizon))
        )
        assert horizon.steps >= 1
        for step in range(horizon.steps):
            assert value + rate * step == function(a + slope * step, b + other_slope * step)


def test_form_matches_value_and_bounds_of_expression():
    operations = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
    operations |= {"floordiv": operator.floordiv, "mod": operator.mod}
    rng, extents = random.Random(2), (5, 3)
    grid = list(product(*map(range, extents)))

    def generate_expression(depth):
        if depth == 0:
            loop = rng.randrange(2)
            return forms.make_identity_forms(2)[loop], lambda point: point[loop]
        name, constant = rng.choice(list(operations)), rng.randrange(1, 5)
        has_two_subtrees = name in ("add", "sub") and rng.random() < 0.7
        a, f = generate_expression(depth - 1)
        b, g = (
            generate_expression(depth - 1)
            if has_two_subtrees
            else (AffineForm(constant), lambda point: constant)
        )
        return forms.combine(name, a, b), lambda point: operations[name](f(point), g(point))

    for _ in range(300):
        form, function = generate_expression(3)
        low, high = forms.compute_bounds(form, extents)
        shifted_form = forms.substitute(
            forms.shift_loop(form, 0, 3, 2), forms.make_identity_forms(2), keep_mod=False
        )
        for i, j in grid:
            assert low <= function((i, j)) <= high
            assert forms.substitute(form, [AffineForm(i), AffineForm(j)]) == AffineForm(
                function((i, j))
            )
            assert forms.substitute(shifted_form, [AffineForm(i), AffineForm(j)]) == AffineForm(
                function((i + 3, j))
            )
