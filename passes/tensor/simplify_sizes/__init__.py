"""The `simplify-sizes` pass, which deduplicates size computations and refines dynamic shapes."""

from collections.abc import Iterable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import arith, cf, func, tensor
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.traits import IsolatedFromAbove

from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.integers import is_integer
from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.sizes.shapes import Quantity, is_ranked
from memplan.analysis.symbols import CalleeResolver, walk_functions
from memplan.interfaces.shapes import DimOp
from memplan.passes.builder import IRBuilder
from memplan.passes.call_bounds import insert_call_bounds_checks
from memplan.passes.effects import erase_unused, is_pure
from memplan.passes.tensor.simplify_sizes.size_checks import hoist_checks, is_shape_derived
from memplan.passes.tensor.simplify_sizes.static_types import refine_types


@dataclass(frozen=True)
class SimplifySizes(ModulePass):
    """Checks argument sizes first, computes each size once, and makes constant sizes static."""

    name = "simplify-sizes"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        insert_call_bounds_checks(op)
        callees = CalleeResolver()
        for function in callees.sort_callees_first(list(walk_functions(op))):
            if not function.is_declaration:
                simplify_sizes(function, callees)


def simplify_sizes(function: func.FuncOp, callees: CalleeResolver) -> None:
    # The second round sees the new reshapes and types, without the dead ops.
    for _ in range(2):
        changed = erase_unused(_SizeSimplifier(function).run(callees))
        if not (erase_unused(refine_types(function)) or changed):
            break


class _SizeSimplifier:
    """Inserts new size computations while analyzing the old ones, and replaces uses last."""

    def __init__(self, function: func.FuncOp) -> None:
        self._function = function
        self._sizes = Sizes(trusts_assertions=False)
        self._sizes.initialize_function(function)
        self._blocks = [list(block.ops) for block in function.body.blocks]
        self._entry_builder = IRBuilder.before(self._blocks[0][0], self._sizes)
        self._operand_replacements: list[tuple[Operation, int, SSAValue]] = []
        self._result_replacements: dict[SSAValue, SSAValue] = {}
        self._redundant_assertions: list[Operation] = []

    def run(self, callees: CalleeResolver) -> list[SSAValue]:
        """Simplifies the function, and returns the values that lost a use and so may be dead."""
        checked = hoist_checks(self._blocks[0], self._entry_builder, callees)
        for ops in self._blocks:
            self._visit(ops, set(checked))
        maybe_dead = [
            *(op.operands[index] for op, index, _ in self._operand_replacements),
            *self._result_replacements,
        ]
        for op, index, value in self._operand_replacements:
            op.operands[index] = value
        for old, new in reversed(self._result_replacements.items()):
            old.replace_all_uses_with(new)
        for op in self._redundant_assertions:
            maybe_dead += op.operands
            Rewriter.erase_op(op)
        return maybe_dead

    def _visit(self, ops: Iterable[Operation], checked: set[Size]) -> None:
        for op in ops:
            self._entry_builder.origin = op
            if isinstance(op, cf.AssertOp):
                condition = self._sizes.infer_value(op.arg)
                if condition == 1 or condition in checked:
                    self._redundant_assertions.append(op)
                    continue
                checked.add(condition)
            if not self._try_replace(op):
                self._rewrite_operands(op)
            if not op.has_trait(IsolatedFromAbove):
                for block in (block for region in op.regions for block in region.blocks):
                    self._visit(list(block.ops), set(checked))

    def _find_shape_derived_size(self, value: SSAValue) -> Size | None:
        """Returns the size that `value` holds if it follows from argument shapes, else None."""
        if not is_integer(value.type) or not isinstance(value, OpResult) or not is_pure(value.op):
            return None
        size = self._sizes.infer_value(value)
        return size if is_shape_derived(size, self._sizes) else None

    def _rewrite_operands(self, op: Operation) -> None:
        if op.results and all(
            self._find_shape_derived_size(result) is not None for result in op.results
        ):
            return  # its users are rewritten instead
        for index, operand in enumerate(op.operands):
            size = self._find_shape_derived_size(operand)
            if size is not None and not isinstance(operand.owner, arith.ConstantOp):
                self._operand_replacements.append(
                    (op, index, self._entry_builder.writer.write(size, operand.type))
                )

    def _try_replace(self, op: Operation) -> bool:
        """Records a replacement if `op` is a reshape, or recomputes an existing data-dependent
        size.
        """
        sizes = self._sizes
        if (
            isinstance(op, tensor.ReshapeOp)
            and is_ranked(op.operands[0])
            and is_ranked(op.results[0])
        ):
            source, result = op.operands[0], op.results[0]
            shape = sizes.infer_shape(result)
            if Size.from_product(shape) == Size.from_product(sizes.infer_shape(source)):
                self._result_replacements[result] = self._create_builder_before(op, shape).reshape(
                    source, shape, result.type
                )
                return True
        if isinstance(op, DimOp | arith.SelectOp) and is_integer(op.results[0].type):
            result = op.results[0]
            size = sizes.infer_value(result)
            leaf = size.atom.meaning if size.atom else None
            is_defined_by_op = leaf == Quantity(result) or (
                isinstance(op, DimOp)
                and isinstance(leaf, Quantity)
                and leaf.value is op.operands[0]
            )
            is_simpler = isinstance(op, DimOp) or (
                isinstance(leaf, Quantity) and leaf.selector is None
            )
            if is_simpler and not is_defined_by_op and not is_shape_derived(size, sizes):
                self._result_replacements[result] = self._create_builder_before(
                    op, [size]
                ).writer.write(size, result.type)
                return True
        return False

    def _create_builder_before(self, op: Operation, needed: Iterable[Size]) -> IRBuilder:
        """Returns a builder before `op`. The shape-derived parts of `needed` are emitted at the
        entry.
        """
        for size in needed:
            for term in (size, *map(Size.from_value, size.collect_transitive_atoms())):
                if term.constant is None and is_shape_derived(term, self._sizes):
                    self._entry_builder.writer.write(term)
        return IRBuilder(InsertPoint.before(op), op, self._sizes, outer=self._entry_builder)
