"""The symbolic contents of a buffer: the original write that produced each element."""

from collections.abc import Iterator
from operator import add, sub
from typing import NamedTuple

from memplan.passes.checking.validate_rewrites.boxes import (
    Box,
    Shift,
    contains_box,
    intersect_boxes,
    merge_adjacent_boxes,
    subtract_box,
    translate_box,
)


class Piece(NamedTuple):
    """Says that element `x` of `box` has the value that `writer` wrote at `x + shift` of its
    buffer.
    """

    box: Box
    writer: object
    """None if the elements are uninitialized."""
    shift: Shift
    partial_term_count: int = 0
    """For an unfinished reduction, the iterations of its tiled loop accumulated so far. Otherwise
    0.
    """


Contents = tuple[Piece, ...]
"""Where pieces overlap, the later one applies."""


def make_uninitialized_piece(box: Box) -> Piece:
    return Piece(box, None, (0,) * len(box))


def write_piece(contents: Contents, new: Piece) -> Contents:
    """Returns `contents` overwritten by `new`.

    Adjacent tiles are merged into one piece, so that the state of a loop does not grow.
    """
    kept = [piece for piece in contents if not contains_box(new.box, piece.box)]
    for index in range(len(kept) - 1, -1, -1):
        piece = kept[index]
        has_same_source = piece.writer is new.writer and piece[2:] == new[2:]
        if has_same_source and (box := merge_adjacent_boxes(piece.box, new.box)):
            kept[index] = Piece(box, *new[1:])
            return tuple(kept)
        if intersect_boxes(piece.box, new.box) is not None:
            break
    return (*kept, new)


def copy_box(source: Contents, box: Box, target: Contents, displacement: Shift) -> Contents:
    """Returns `target` after `box` of `source` is copied into it, at indices offset by
    `displacement`.
    """
    target = write_piece(target, make_uninitialized_piece(translate_box(box, displacement)))
    for piece in source:
        if (overlap := intersect_boxes(box, piece.box)) is not None:
            overlap, shift = (
                translate_box(overlap, displacement),
                tuple(map(sub, piece.shift, displacement)),
            )
            new = (
                Piece(overlap, piece.writer, shift, piece.partial_term_count)
                if piece.writer
                else make_uninitialized_piece(overlap)
            )
            target = write_piece(target, new)
    return target


def iter_visible_pieces(contents: Contents, box: Box) -> Iterator[tuple[Box, Piece]]:
    """Partitions `box`, and yields each sub-box with the piece of `contents` that was last written
    there.
    """
    uncovered = [box]
    for piece in reversed(contents):
        pending, uncovered = uncovered, []
        for sub_box in pending:
            if contains_box(piece.box, sub_box):
                yield sub_box, piece
            elif (overlap := intersect_boxes(sub_box, piece.box)) is None:
                uncovered.append(sub_box)
            else:
                yield overlap, piece
                uncovered += subtract_box(sub_box, overlap)
        if not uncovered:
            return
    yield from ((sub_box, make_uninitialized_piece(sub_box)) for sub_box in uncovered)


def find_mismatch(
    actual: Contents, box: Box, expected: Contents, displacement: Shift
) -> tuple[Piece, Piece] | None:
    """Compares `box` of `actual` with `expected`, at indices offset by `displacement`.

    Returns the actual and the expected piece for a sub-box that differs, or None. Elements that are
    uninitialized in `expected` match anything.
    """
    for sub_box, piece in iter_visible_pieces(actual, box):
        for expected_box, expected_piece in iter_visible_pieces(
            expected, translate_box(sub_box, displacement)
        ):
            if expected_piece.writer is None:
                continue
            shift = tuple(map(add, expected_piece.shift, displacement))
            if piece.writer is not expected_piece.writer or piece[2:] != (
                shift,
                expected_piece.partial_term_count,
            ):
                actual_box = translate_box(expected_box, tuple(-delta for delta in displacement))
                return piece._replace(box=actual_box), expected_piece._replace(
                    box=actual_box, shift=shift
                )
    return None
