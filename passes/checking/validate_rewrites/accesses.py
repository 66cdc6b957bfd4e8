"""One execution of a statement: its loop extents, and the elements that each operand accesses."""

from collections.abc import Iterator
from math import prod
from operator import neg
from typing import NamedTuple

from memplan.dialects.locations import format_value_name
from memplan.passes.checking.validate_rewrites import forms
from memplan.passes.checking.validate_rewrites.boxes import (
    Box,
    Shift,
    compute_bounding_box,
    count_elements,
    intersect_boxes,
)
from memplan.passes.checking.validate_rewrites.errors import Trap
from memplan.passes.checking.validate_rewrites.forms import AffineForms
from memplan.passes.checking.validate_rewrites.program import Node, Operand, Statement
from memplan.passes.checking.validate_rewrites.values import (
    Allocation,
    NodeEvaluator,
    StridedView,
    compose_indices,
)


class OperandAccess(NamedTuple):
    """The elements of `root` that an operand accesses, as `indices` over loops of `extents`."""

    root: Allocation
    indices: AffineForms
    extents: tuple[int, ...]
    """The extents of the statement's loops. For a load, which may read any element, the view's
    shape.
    """
    box: Box | None
    """The bounding box of the accessed elements, or None if there are none."""

    @property
    def name(self) -> str:
        return format_value_name(self.root.value)


def make_full_access(view: StridedView) -> OperandAccess:
    """Returns an access to every element of `view`."""
    box = None if 0 in view.shape else compute_bounding_box(view.indices, view.shape)
    return OperandAccess(view.root, view.indices, view.shape, box)


def compute_constant_shift(
    a: AffineForms, b: AffineForms, extents: tuple[int, ...]
) -> Shift | None:
    """Returns `a - b` for each axis if it is constant over loops of `extents`, or else None."""
    distances = [
        forms.compute_constant_difference(a_index, b_index, extents)
        for a_index, b_index in zip(a, b)
    ]
    return (
        None
        if len(a) != len(b) or any(distance is None for distance in distances)
        else tuple(distances)
    )  # pyright: ignore


def negate_shift(shift: Shift) -> Shift:
    return tuple(map(neg, shift))


class StatementInstance:
    """A statement with its operands evaluated. The constructor raises `Trap` if their shapes are
    invalid.
    """

    def __init__(self, statement: Statement, values: NodeEvaluator) -> None:
        self.statement, self._values = statement, values
        views: list[StridedView | None] = [
            values[node]
            if indices or index in statement.reads or index in statement.outputs
            else None
            for index, (node, indices) in enumerate(zip(statement.operands, statement.maps))
        ]
        self.extents = self._infer_extents(views)
        self.is_empty = 0 in self.extents
        self.accesses: dict[Operand, OperandAccess] = {}
        for operand in () if self.is_empty else (*statement.reads, *statement.outputs):
            if isinstance(operand, Node):
                self.accesses[operand] = make_full_access(values[operand])
            elif operand not in self.accesses and (view := views[operand]):
                self.accesses[operand] = self._compute_access(view, statement.maps[operand])

    def _infer_extents(self, views: list[StridedView | None]) -> tuple[int, ...]:
        """Returns the extent of each loop, from the axes of `views` that it indexes directly."""
        extents: dict[object, int] = {}
        for view, indices in zip(views, self.statement.maps):
            for size, (constant, terms) in zip(view.shape if view else (), indices):
                if len(terms) == 1 and terms[0][1] == 1 and not constant:
                    loop = terms[0][0]
                    if isinstance(loop, int) and extents.setdefault(loop, size) != size:
                        self._raise_trap(
                            view,
                            "has a different loop extent from another operand",
                            size - extents[loop],
                        )
        self._values.passed_check_count += 1
        return tuple([extents[loop] for loop in range(self.statement.loop_count)])

    def _compute_access(self, view: StridedView, indices: AffineForms) -> OperandAccess:
        """Returns the access to `view` at `indices`, after checking that linear indices are in
        bounds.
        """
        for size, form in zip(view.shape, indices):
            is_loop = len(form.terms) == 1 and form.terms[0][1] == 1 and not form.constant
            if not is_loop and forms.is_linear(form):
                low, high = forms.compute_bounds(form, self.extents)
                if low < 0 or high >= size:
                    self._raise_trap(view, "is too small", high - size + 1)
        indices = compose_indices(view, indices)
        return OperandAccess(
            view.root, indices, self.extents, compute_bounding_box(indices, self.extents)
        )

    def _raise_trap(self, view: StridedView | None, problem: str, gap: int) -> None:
        assert view is not None
        raise Trap(
            f"has an operand, in {format_value_name(view.root.value)}, that {problem}", int(gap)
        )

    def writes_entire_box(self, output: int) -> bool:
        """Returns whether operand `output` writes every element of its bounding box."""
        access, reductions = self.accesses[output], self.statement.reductions
        if all(len(form.terms) <= 1 and forms.is_linear(form) for form in access.indices):
            return True
        count = prod(extent for loop, extent in enumerate(self.extents) if loop not in reductions)
        return count == count_elements(access.box or ())

    def iter_hazards(self) -> Iterator[tuple[Operand, int]]:
        """Yields each (operand, output) pair where the output may modify the operand during the
        statement.
        """
        for output in self.statement.outputs:
            write = self.accesses[output]
            for operand, access in self.accesses.items():
                if operand == output or access.box is None:
                    continue
                if access.root is not write.root:
                    if access.root.is_shared and write.root.is_shared:
                        yield operand, output
                elif intersect_boxes(access.box, write.box or ()) is not None and not (
                    self._is_elementwise_in_place(operand, output)
                ):
                    yield operand, output

    def _is_elementwise_in_place(self, operand: Operand, output: int) -> bool:
        """Returns whether each element of `operand` is read only by the iteration that writes it to
        `output`.
        """
        statement = self.statement
        if isinstance(operand, Node) or operand in statement.outputs or statement.reductions:
            return False
        shift = compute_constant_shift(
            self.accesses[operand].indices, self.accesses[output].indices, self.extents
        )
        return shift is not None and not any(shift)

    def match_copy(self) -> tuple[OperandAccess, OperandAccess, Shift] | None:
        """Returns (source, target, shift) if the statement only copies a box into a local buffer,
        or else None.
        """
        statement, output = self.statement, len(self.statement.operands) - 1
        if len(statement.results) != 1 or statement.assertions or statement.reductions:
            return None
        if statement.results[0].kind != "element" or self.accesses[output].root.is_shared:
            return None
        source, target = self.accesses[statement.results[0].data], self.accesses[output]
        shift = compute_constant_shift(target.indices, source.indices, self.extents)
        if shift is None or not self.writes_entire_box(output) or any(self.iter_hazards()):
            return None
        return source, target, shift
