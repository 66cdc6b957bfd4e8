"""Plans tiles.mlir into a 64 KiB scratchpad: python examples/double_buffering/plan.py"""

from pathlib import Path

import npu
from xdsl.context import Context
from xdsl.dialects.builtin import MemRefType
from xdsl.parser import Parser

from memplan import dialects, hooks, passes


@hooks.describe(npu.DmaOp)
def describe_dma(op: npu.DmaOp) -> hooks.Behaviour:
    return hooks.Behaviour(reads=[op.source], writes=[op.target], starts=hooks.Token(op.token))


@hooks.describe(npu.WaitOp)
def describe_wait(op: npu.WaitOp) -> hooks.Behaviour:
    return hooks.Behaviour(awaits=[hooks.Token(op.token)])


@hooks.describe(npu.ComputeOp)
def describe_compute(op: npu.ComputeOp) -> hooks.Behaviour:
    return hooks.Behaviour(reads=[op.source], writes=[op.target])


@hooks.describe_layout(npu.BankedAttr)
def count_banked_elements(buffer: MemRefType) -> int:
    """Returns the number of elements that `buffer` occupies, including each row's padding."""
    rows, columns = buffer.get_shape()
    return rows * (columns + 1)


def main() -> None:
    context = Context()
    dialects.register(context)
    context.load_dialect(npu.Npu)
    module = Parser(context, Path(__file__).with_name("tiles.mlir").read_text()).parse_module()

    scratchpad = "spm base=0x20000 capacity=65536 alignment=32"
    passes.StaticPlanMemory(spaces=(scratchpad,)).apply(context, module)
    passes.KillAfterLastUse().apply(context, module)
    passes.VerifyMemoryPlan().apply(context, module)

    plan = passes.plan_of(module, "main")
    arena = plan.arena("spm")
    print(f"spm: {arena.bytes} of 65536 bytes")
    for buffer in plan.buffers:
        print(f"{(arena.base or 0) + (buffer.offset or 0):#x}  {buffer.size:6}  {buffer.name}")


if __name__ == "__main__":
    main()
