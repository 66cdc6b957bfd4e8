"""Keeps integer accumulators in registers where one kernel can initialize, reduce and consume them.

The accumulator buffer becomes a `memref.alloca` that is marked `memory.in_registers`. The consuming
op also takes the operands of the other two ops, without reading them. The planner therefore keeps
those live until the kernel's last store, and the checker verifies that.
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import memref
from xdsl.dialects.builtin import IntegerType, MemRefType, ModuleOp, UnitAttr
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from memplan.analysis.nests.expressions import Expression, Read
from memplan.analysis.nests.indices import Index
from memplan.analysis.nests.lifting import lift_op
from memplan.analysis.nests.nest import Nest
from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.symbols import collect_function_definitions
from memplan.dialects.locations import inherit_location
from memplan.dialects.memory import IN_REGISTERS
from memplan.dialects.structured import as_structured
from memplan.dialects.traversal import walk_ops
from memplan.dialects.values import get_element_type
from memplan.passes.buffer.steps import BlockSchedule
from memplan.passes.checking.validate_rewrites import validate_rewrite
from memplan.passes.cleanup import run_cse_and_dce, walk_code_blocks
from memplan.passes.nest_rewriter import NestRewriter
from memplan.passes.nest_writer import emit_nest


@dataclass(frozen=True)
class AccumulatorsToRegisters(ModulePass):
    """Only for memplan's code generator: any other would put the accumulators on the stack."""

    name = "accumulators-to-registers"

    mark_only: bool = False
    """Only marks the module, so that later passes count no memory for the accumulators."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not any(map(_is_integer_reduction, walk_ops(op))):
            return
        op.attributes[IN_REGISTERS] = UnitAttr()
        if self.mark_only:
            return
        accumulator_allocs: list[memref.AllocOp] = []
        with validate_rewrite(self.name, op):
            for function in collect_function_definitions(op):
                rewriter = NestRewriter()
                for program in [
                    BlockSchedule(rewriter, block) for block in walk_code_blocks(function)
                ]:
                    accumulator_allocs += [
                        _isolate_accumulator(program, root) for root in program.accumulators
                    ]
                run_cse_and_dce(function)
        for alloc in accumulator_allocs:
            alloca = memref.AllocaOp.build(
                operands=[alloc.dynamic_sizes, []],
                result_types=alloc.result_types,
                attributes={IN_REGISTERS: UnitAttr()},
            )
            inherit_location(alloca, alloc)
            Rewriter.replace_op(alloc, alloca)


def _is_integer_reduction(op: Operation) -> bool:
    if not (op.regions and (structured_op := as_structured(op)) and any(structured_op.reductions)):
        return False
    is_integer = any(
        isinstance(get_element_type(output), IntegerType) for output in structured_op.outputs
    )
    return (
        is_integer and (lifted_op := lift_op(op)) is not None and bool(lifted_op.nest.accumulation)
    )


def _isolate_accumulator(program: BlockSchedule, root: SSAValue) -> memref.AllocOp:
    """Moves the accumulator in `root` to a new buffer of exactly the shape that its three steps
    use.

    Returns the allocation of that buffer.
    """
    rewriter, last = program.rewriter, program.accumulators[root]
    steps = program.steps[last - 2 : last + 1]
    nests: list[Nest[Size]] = [step.nest for step in steps if step.nest]
    axes = nests[1].output.indices
    shape = [Size.from_value(1) if i.loop is None else nests[1].extents[i.loop] for i in axes]
    rewriter.visit(steps[-1].op, origin=steps[1].op)
    accumulator = rewriter.create_empty(shape, get_element_type(root), MemRefType)

    def redirect_read(expression: Expression) -> Expression:
        if isinstance(expression, Read) and expression.source is root:
            return Read(accumulator, tuple(index - index.offset for index in expression.indices))
        return expression

    new_ops: list[Operation] = []
    for step, nest in zip(steps, nests):
        rewriter.origin = step.op
        earlier_operands = (
            v for op in new_ops for v in op.operands if isinstance(v.type, MemRefType)
        )
        keep_alive_reads = [
            Read(v, (Index(),) * len(rewriter.sizes.infer_shape(v)))
            for v in earlier_operands
            if v is not accumulator
        ]
        new_ops.append(
            emit_nest(
                rewriter,
                nest.rewrite_accesses(redirect_read),
                keep_alive_reads if step is steps[-1] else (),
            )
        )
    for step in steps:
        rewriter.visit(step.op)
        rewriter.erase(step.op)
    assert isinstance(accumulator.owner, memref.AllocOp)
    return accumulator.owner
