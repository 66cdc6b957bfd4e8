"""Tiles, plans, verifies and simulates a model for a hypothetical accelerator.

    python examples/accelerator/run.py [MODEL.mlir DATA.npz]

The chip computes only in its 8 KiB scratchpad, and has one DMA channel. DATA.npz holds the inputs
(in0, in1, ...) and the expected result (out0).
"""

import sys
from pathlib import Path

import numpy as np
from xdsl.context import Context
from xdsl.dialects import arith, memref
from xdsl.dialects.builtin import BoolAttr, IndexType, IntegerAttr, ModuleOp
from xdsl.irdl import IRDLOperation, irdl_op_definition, operand_def, prop_def, var_operand_def
from xdsl.rewriter import Rewriter

import memplan
from memplan import hooks, passes

SCRATCHPAD = "spm base=0x20000 capacity=8192 alignment=32"


@irdl_op_definition
class DmaOp(IRDLOperation):
    """Queues a copy.

    `numbers` are the source indices, the target indices, the element count, and optionally a stride
    and the number of elements per stride.
    """

    name = "npu.dma"

    channel = operand_def(IndexType)
    source = operand_def()
    target = operand_def()
    numbers = var_operand_def(IndexType)
    stores = prop_def(BoolAttr)


@irdl_op_definition
class WaitOp(IRDLOperation):
    """Waits for one copy of a channel."""

    name = "npu.wait"

    channel = operand_def(IndexType)


@hooks.describe(DmaOp)
def describe_dma(op: DmaOp) -> hooks.Behaviour:
    return hooks.Behaviour(reads=[op.source], writes=[op.target], starts=hooks.Token(op.channel))


@hooks.describe(WaitOp)
def describe_wait(op: WaitOp) -> hooks.Behaviour:
    return hooks.Behaviour(awaits=[hooks.Token(op.channel)])


@hooks.describe_execution(DmaOp)
def simulate_dma(
    op: DmaOp, channel: int, source: np.ndarray, target: np.ndarray, *numbers: int
) -> None:
    """Copies from `source` to `target`, with `numbers` as in `DmaOp`.

    The simulator calls this at the matching wait, which exposes a buffer that is reused too early.
    """
    rank = source.ndim
    count, *striding = numbers[2 * rank :]
    if count:
        stride, run_length = striding or (count, count)
        dense = np.arange(count)
        strided = (
            dense // run_length * stride + dense % run_length
        )  # the stride applies to main memory
        source_start, target_start = (
            np.ravel_multi_index(indices, array.shape) if rank else 0
            for indices, array in ((numbers[:rank], source), (numbers[rank : 2 * rank], target))
        )
        source_offsets, target_offsets = (
            (dense, strided) if op.stores.value.data else (strided, dense)
        )
        target.flat[target_start + target_offsets] = source.flat[source_start + source_offsets]


def select_instructions(module: ModuleOp) -> None:
    """Replaces the `memref` DMA ops in `module` with `npu.dma` and `npu.wait`."""
    for op in list(module.walk()):
        if isinstance(op, memref.DmaStartOp | memref.DmaWaitOp):
            channel = arith.ConstantOp(IntegerAttr(0, IndexType()))
            new_op = WaitOp(operands=[channel])
            if isinstance(op, memref.DmaStartOp):
                dma = memplan.dialects.split_dma_operands(op)
                numbers = [*dma.source_indices, *dma.target_indices, dma.element_count]
                operands = [channel, dma.source, dma.target, [*numbers, *dma.striding]]
                stores = BoolAttr.from_bool("spm" in str(dma.source.type))
                new_op = DmaOp(operands=operands, properties={"stores": stores})
            Rewriter.replace_op(op, [channel, new_op])


def main(model: Path, data_path: Path) -> None:
    module, context = memplan.parse(model.read_text(), str(model)), Context()
    for module_pass in (
        passes.LowerTmTensor(),
        passes.SimplifySizes(),
        passes.Simplify(),
        passes.Fuse(),
        passes.Bufferize(),
        passes.InPlace(),
        passes.TileToScratchpad("spm", capacity=8192, alignment=32),
    ):
        module_pass.apply(context, module)
    print(f"transferred: {passes.plan_of(module).transferred_bytes:,} bytes")
    select_instructions(module)
    passes.StaticPlanMemory(spaces=(SCRATCHPAD,)).apply(context, module)

    # `compile` keeps the existing plan and verifies it. The debug executor poisons unwritten bytes.
    simulator, data = memplan.compile(module, executor="debug"), np.load(data_path)
    arena = simulator.plan.arena("spm")
    print(f"scratchpad: {arena.bytes:,} bytes at {arena.base:#x}")
    result = simulator(*(data[key] for key in data if key.startswith("in")))
    np.testing.assert_allclose(result, data["out0"], rtol=1e-3, atol=2e-4)
    print("the simulated result is right")


if __name__ == "__main__":
    examples = Path(__file__).parent.parent
    main(*map(Path, sys.argv[1:] or (examples / "resnet.mlir", examples / "resnet.npz")))
