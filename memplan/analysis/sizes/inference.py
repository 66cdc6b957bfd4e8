"""Infers a program's integers and dimensions as polynomials with bounds."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, reduce
from itertools import takewhile
from operator import or_

from xdsl.dialects import arith, cf, func, memref, scf
from xdsl.dialects.builtin import DYNAMIC_INDEX, i1
from xdsl.dialects.linalg import ops as linalg
from xdsl.ir import Block, BlockArgument, Operation, OpResult, Region, SSAValue

from memplan.analysis.sizes.algebra import Algebra, AtomFunction
from memplan.analysis.sizes.declared_bounds import parse_declared_bounds
from memplan.analysis.sizes.induction_variables import infer_induction_span, infer_linalg_index_span
from memplan.analysis.sizes.integers import (
    ScalarOpSpec,
    evaluate_scalar,
    get_type_range,
    is_integer,
)
from memplan.analysis.sizes.polynomial import Atom, Interval, Size
from memplan.analysis.sizes.shape_tensors import (
    get_scalar_operands,
    infer_scalar_result,
    infer_tensor_element,
)
from memplan.analysis.sizes.shapes import (
    Quantity,
    Rule,
    get_static_shape,
    infer_result_dimension,
    infer_sizes,
    is_ranked,
)
from memplan.analysis.sizes.solver import Solver
from memplan.analysis.symbols import CalleeResolver
from memplan.dialects.traversal import get_dialect_name
from memplan.interfaces.control_flow import (
    Control,
    Operand,
    compute_reverse_postorder,
    find_incoming_operands,
    get_exit_terminators,
    is_control,
)
from memplan.interfaces.shapes import DimOp


class Sizes:
    """A lazy, cached size analysis. While it is in use, ops may be added but not modified.

    Sizes from different instances are not comparable. A function's leading assertions are assumed
    throughout the function. Their own conditions stay unknown, so that no pass removes them as
    proven.
    """

    def __init__(self, *, trusts_assertions: bool = True) -> None:
        self.algebra = Algebra()
        self._trusts_assertions = trusts_assertions
        self._solver = Solver(self._infer_quantity)
        self._callees = CalleeResolver()
        self._initialized_functions: set[func.FuncOp] = set()
        self._block_orders: dict[Region, dict[Block | None, int]] = {}

    def infer_value(self, infer_value: SSAValue) -> Size:
        return self._solver.solve(Quantity(infer_value))

    def infer_dim(self, shaped: SSAValue, axis: int) -> Size:
        static_size = get_static_shape(shaped)[axis]
        return (
            self._solver.solve(Quantity(shaped, axis))
            if static_size < 0
            else Size.from_value(static_size)
        )

    def infer_shape(self, shaped: SSAValue) -> tuple[Size, ...]:
        static_sizes = get_static_shape(shaped)
        if DYNAMIC_INDEX not in static_sizes:
            return _convert_static_shape(static_sizes)
        return tuple([self.infer_dim(shaped, axis) for axis in range(len(static_sizes))])

    def infer_element(self, tensor: SSAValue, index: tuple[int, ...]) -> Size:
        return self._solver.solve(Quantity(tensor, index))

    def declare(self, quantity: Quantity, size: Size) -> None:
        """Records that `quantity` equals `size`, for a caller that has just created its ops."""
        self._solver.set_size(quantity, size)

    def make_opaque(self, value: SSAValue) -> Size:
        """Returns an atom for the scalar `value`, without analyzing the op that defines it."""
        return self._make_unknown(Quantity(value))

    def run_rule[T](self, rule: Rule[T]) -> T:
        """Runs a caller-supplied `rule` and returns its result."""
        return self._solver.run_rule(rule)

    def compute_interval(self, size: Size) -> Interval:
        return self.algebra.compute_interval(size)

    def is_argument_derived(self, size: Size) -> bool:
        """Returns whether `size` depends only on the shapes and scalars of its function's
        arguments.
        """
        return all(atom.from_arguments for atom in size.iter_atoms())

    def translate_to_caller(self, size: Size, call: func.CallOp) -> Size:
        """Rewrites `size`, a function of the callee's arguments, in terms of `call`'s operands."""
        return self.run_rule(self._translate_to_caller(size, call))

    def substitute(self, size: Size, values: Mapping[Atom, Size]) -> Size:
        """Returns `size` with atoms replaced according to `values`, even inside other atoms."""
        replacements: dict[Atom, Size] = {}
        for atom in size.collect_transitive_atoms():
            operands = [
                operand.substitute_atoms(replacements.__getitem__) for operand in atom.operands
            ]
            if isinstance(atom.meaning, AtomFunction):
                replacements[atom] = self.algebra.apply(atom.meaning, *operands)
            elif isinstance(atom.meaning, ScalarOpSpec):
                replacements[atom] = evaluate_scalar(self.algebra, atom.meaning, operands)
            else:
                replacements[atom] = values[atom] if atom in values else Size.from_value(atom)
        return size.substitute_atoms(replacements.__getitem__)

    def initialize_function(self, function: func.FuncOp) -> None:
        """Validates the declared bounds of `function` and assumes its leading assertions.

        The first query about one of its arguments calls this implicitly.
        """
        if function in self._initialized_functions or function.is_declaration:
            return
        self._initialized_functions.add(function)
        # Create the atoms in argument order, so that an equality keeps the earlier argument.
        for argument in function.args:
            for axis, _ in enumerate(parse_declared_bounds(function, argument)):
                self._make_argument_atom(
                    function, Quantity(argument, axis if is_ranked(argument) else None)
                )
        assertions = list(find_leading_assertions(function)) if self._trusts_assertions else []
        checkpoint = self._solver.get_checkpoint()
        facts: list[SSAValue] = []
        for assertion in assertions:
            facts.append(assertion.arg)
            self.assume(facts, checkpoint)
        self._solver.restore_checkpoint(checkpoint)
        for assertion in assertions:
            self._solver.set_size(
                Quantity(assertion.arg), self._make_unknown(Quantity(assertion.arg))
            )

    def assume(self, conditions: list[SSAValue], checkpoint: int = 0) -> None:
        """Assumes the last of `conditions`, and discards the sizes cached after `checkpoint`.

        The other conditions are earlier assumptions, which are reapplied because a new equality may
        change their form.
        """
        if not self.algebra.assume(self.infer_value(conditions[-1])):
            return
        self._solver.restore_checkpoint(checkpoint)
        for condition in conditions[:-1]:
            if self.algebra.assume(self.infer_value(condition)):
                self._solver.restore_checkpoint(checkpoint)

    def _infer_quantity(self, quantity: Quantity) -> Rule[Size]:
        value, selector = quantity
        if isinstance(selector, int) and get_static_shape(value)[selector] != DYNAMIC_INDEX:
            return Size.from_value(get_static_shape(value)[selector])
        if selector is None and not is_integer(value.type) and not isinstance(value, OpResult):
            return self._make_unknown(quantity)
        is_select = isinstance(value, OpResult) and isinstance(value.op, arith.SelectOp)
        may_join = isinstance(selector, int) or (
            selector is None and is_integer(value.type) and not is_select
        )
        if may_join and (operands := find_incoming_operands(value)):
            return (yield from self._join(quantity, operands))
        if isinstance(value, OpResult):
            size = yield from self._infer_op_result(value, quantity)
        else:
            assert isinstance(value, BlockArgument)
            size = yield from self._infer_block_argument(value, quantity)
        return self._make_unknown(quantity) if size is None else size

    def _infer_op_result(self, result: OpResult, quantity: Quantity) -> Rule[Size | None]:
        op, selector = result.op, quantity.selector
        if isinstance(selector, tuple):
            return (yield from infer_tensor_element(self.algebra, result, selector))
        if isinstance(op, func.CallOp):
            return (yield from self._infer_call_result(op, result.index, quantity))
        if selector is not None:
            return (yield from infer_result_dimension(result, selector))
        if isinstance(op, linalg.IndexOp):
            return self._make_induction_variable(
                quantity, (yield from infer_linalg_index_span(op, op.dim.value.data))
            )
        if isinstance(op, memref.ExtractStridedMetaDataOp):
            axis = result.index - 2
            is_size = 0 <= axis < len(get_static_shape(op.operands[0]))
            return (yield Quantity(op.operands[0], axis)) if is_size else None
        if (
            get_dialect_name(op) not in ("arith", "math", "affine", "tensor", "memref")
            or op.regions
        ):
            return None
        operands = yield from infer_sizes(get_scalar_operands(op))
        size = yield from infer_scalar_result(self.algebra, op, operands)
        if size is not None and op.name == "tensor.extract" and not self.is_argument_derived(size):
            # Use the extracted value itself: the tensor may be dead where the size is needed.
            return self._make_unknown(quantity, self.compute_interval(size))
        return size

    def _infer_block_argument(
        self, argument: BlockArgument, quantity: Quantity
    ) -> Rule[Size | None]:
        parent = argument.block.parent_op()
        if parent is None or argument.block.prev_block or isinstance(quantity.selector, tuple):
            return None
        if isinstance(parent, func.FuncOp):
            self.initialize_function(parent)
            return self._make_argument_atom(parent, quantity)
        if quantity.selector is None:
            return self._make_induction_variable(
                quantity, (yield from infer_induction_span(self.algebra, argument))
            )
        if is_control(parent, Control.FORALL):
            shared = parent.operands[argument.index - len(argument.block.args)]
            return (yield Quantity(shared, quantity.selector))
        return None

    def _make_argument_atom(self, function: func.FuncOp, quantity: Quantity) -> Size:
        argument, selector = quantity
        assert isinstance(argument, BlockArgument) and not isinstance(selector, tuple)
        bounds = parse_declared_bounds(function, argument)[selector or 0]
        return self.algebra.make_atom(quantity, (), bounds, is_extent=selector is not None)

    def _make_unknown(
        self,
        quantity: Quantity,
        bounds: Interval | None = None,
        span: tuple[Size, Size] | None = None,
    ) -> Size:
        """Returns an opaque atom for `quantity`, within `bounds` and the range of its type."""
        value, selector = quantity
        type = getattr(value.type, "element_type", value.type)
        type_range = Interval(0) if isinstance(selector, int) else get_type_range(type)
        bounds = type_range & (bounds or type_range)
        if bounds.low_or_inf > bounds.high_or_inf:  # The quantity is unreachable.
            bounds = type_range & Interval(bounds.low, bounds.low)
        is_extent = isinstance(selector, int) or span is not None
        return self.algebra.make_atom(
            quantity, (), bounds, from_arguments=False, is_extent=is_extent, span=span
        )

    def _make_induction_variable(
        self, quantity: Quantity, span: tuple[Size, Size] | None
    ) -> Size | None:
        if span is None:
            return None
        first, last = map(self.compute_interval, span)
        return self._make_unknown(quantity, Interval(first.low, last.high), span)

    def _join(self, quantity: Quantity, operands: list[Operand]) -> Rule[Size]:
        """Infers a `quantity` that control flow selects from `operands` (a phi).

        For a loop, assumes that the quantity is invariant, and retracts that if a back edge
        disagrees.
        """
        value, selector = quantity
        entry_operands, back_operands = self._split_at_back_edges(value, operands)
        entry_quantities, back_quantities = (
            [Quantity(o.value, selector) for o in group]
            for group in (entry_operands, back_operands)
        )
        sizes = yield from infer_sizes(entry_quantities)
        if not sizes or (back_quantities and not self._solver.can_assume()):
            return self._make_unknown(quantity)
        if len(set(sizes)) == 1 and not _is_region_local(sizes[0], entry_operands[0].op):
            back_sizes = yield from self._solver.assume(quantity, sizes[0], back_quantities)
            if all(size == sizes[0] for size in back_sizes):
                self._solver.confirm(quantity)
                return sizes[0]
            self._solver.retract(quantity)
        if (choice := (yield from self._infer_select(value, sizes))) is not None:
            return choice
        sizes += yield from self._solver.assume(
            quantity, self._make_unknown(quantity), back_quantities
        )
        self._solver.retract(quantity)
        return self._make_unknown(quantity, reduce(or_, map(self.compute_interval, sizes)))

    def _infer_select(self, value: SSAValue, arms: Sequence[Size]) -> Rule[Size | None]:
        """Returns `value` as a select among `arms`, if all its inputs are argument-derived."""
        op = value.owner
        if not isinstance(op, Operation) or not all(map(self.is_argument_derived, arms)):
            return None
        if not isinstance(op, scf.IfOp | arith.SelectOp) or op.operands[0].type != i1:
            return None
        condition = yield Quantity(op.operands[0])
        return (
            self.algebra.select(condition, *arms) if self.is_argument_derived(condition) else None
        )

    def _split_at_back_edges(
        self, value: SSAValue, operands: list[Operand]
    ) -> tuple[list[Operand], list[Operand]]:
        block = value.owner
        if not isinstance(block, Block):
            return operands, []
        if block.prev_block is None:
            return operands[:1], operands[1:]
        region = block.parent
        assert region is not None
        if region not in self._block_orders:
            self._block_orders[region] = {
                b: i for i, b in enumerate(compute_reverse_postorder(region))
            }
        order = self._block_orders[region]
        reachable = [(order[o.op.parent], o) for o in operands if o.op.parent in order]
        return (
            [operand for position, operand in reachable if position < order[block]],
            [operand for position, operand in reachable if position >= order[block]],
        )

    def _infer_call_result(
        self, call: func.CallOp, index: int, quantity: Quantity
    ) -> Rule[Size | None]:
        callee = self._callees.resolve(call)
        if callee is None or self._callees.is_recursive(callee):
            return None
        if quantity.selector is None and not is_integer(quantity.value.type):
            return None
        returned = (
            Quantity(terminator.operands[index], quantity.selector)
            for terminator in get_exit_terminators(callee)
        )
        sizes = yield from infer_sizes(returned)
        if len(set(sizes)) == 1 and self.is_argument_derived(sizes[0]):
            return (yield from self._translate_to_caller(sizes[0], call))
        return (
            self._make_unknown(quantity, reduce(or_, map(self.compute_interval, sizes)))
            if sizes
            else None
        )

    def _translate_to_caller(self, size: Size, call: func.CallOp) -> Rule[Size]:
        caller_sizes: dict[Atom, Size] = {}
        for atom in size.collect_transitive_atoms():
            if isinstance(atom.meaning, Quantity):
                argument, selector = atom.meaning
                assert isinstance(argument, BlockArgument)
                caller_sizes[atom] = yield Quantity(call.operands[argument.index], selector)
        return self.substitute(size, caller_sizes)


@lru_cache(maxsize=1024)
def _convert_static_shape(shape: tuple[int, ...]) -> tuple[Size, ...]:
    return tuple(map(Size.from_value, shape))


def find_leading_assertions(function: func.FuncOp) -> Iterator[cf.AssertOp]:
    """Yields the assertions that run before any op with regions or a dynamically sized value."""

    def is_prologue_op(op: Operation) -> bool:
        if isinstance(op, DimOp):
            return True
        shaped = filter(is_ranked, (*op.operands, *op.results))
        return not op.regions and all(
            DYNAMIC_INDEX not in get_static_shape(value) for value in shaped
        )

    ops = takewhile(is_prologue_op, function.body.blocks[0].ops)
    return (op for op in ops if isinstance(op, cf.AssertOp))


def _is_region_local(size: Size, terminator: Operation) -> bool:
    """Returns whether `size` depends on a value defined inside the op that `terminator` exits."""
    owner = terminator.parent_op()
    if terminator.next_op or terminator.successors or owner is None:
        return False
    values = (
        atom.meaning.value
        for atom in size.collect_transitive_atoms()
        if isinstance(atom.meaning, Quantity)
    )
    return any(owner.is_ancestor(value.owner) for value in values)
