"""Generated tensor programs in which ops of a foreign dialect replace some linalg ops.

Hooks define their bufferization, in-place behavior and execution. The unmodified program is the
reference.
"""

from random import Random

from support.agreement import Oracle, annotate_errors, generate_program
from xdsl.dialects import func
from xdsl.dialects.builtin import IntegerAttr, ModuleOp, TensorType, UnregisteredOp
from xdsl.ir import Block, Region
from xdsl.rewriter import Rewriter

from memplan import hooks
from memplan.hooks import Behaviour
from memplan.passes.effects import collect_live_ins
from memplan.runtime.debug import interpret

_ORIGINALS = []


@hooks.describe_bufferization("guest.on_tensors")
def _bufferize(op, operands, results):
    return UnregisteredOp.with_name("guest.on_buffers").create(
        operands=[*operands, *results], attributes={"number": op.attributes["number"]}
    )


@hooks.describe("guest.on_buffers")
def _describe(op):
    """The op reads all inputs before it writes, so its output may alias any input."""
    *inputs, output = op.operands
    buffers = [operand for operand in inputs if hasattr(operand.type, "shape")]
    pairs = [(output, operand) for operand in buffers]
    return Behaviour(buffers, [output], overwrites=[output], in_place=pairs)


@hooks.describe_execution("guest.on_buffers")
def _execute(op, *operands):
    *inputs, output = operands
    original = _ORIGINALS[op.attributes["number"].value.data]
    (output[...],) = interpret(original, "main", inputs)


def _is_replaceable(op):
    if op.dialect_name() != "linalg" or [*map(type, op.result_types)] != [TensorType]:
        return False
    shaped = (
        value.type for value in (*collect_live_ins(op), *op.results) if hasattr(value.type, "shape")
    )
    return all(min(shaped_type.get_shape(), default=1) > 0 for shaped_type in shaped)


def _replace(op):
    """Replaces `op` with a foreign op, and stores it as a function in `_ORIGINALS`.

    A `tensor.empty` destination is cloned into that function, since its contents are undefined.
    """
    is_empty = getattr(op.operands[-1].owner, "name", "") == "tensor.empty"
    outlined_ops = [op.operands[-1].owner] * is_empty + [op]
    inputs = list(dict.fromkeys(collect_live_ins(*outlined_ops)))
    block = Block(arg_types=[value.type for value in inputs])
    copies = dict(zip(inputs, block.args))
    block.add_ops(
        [
            *(outlined.clone(copies) for outlined in outlined_ops),
            func.ReturnOp(copies[op.results[0]]),
        ]
    )
    function = func.FuncOp("main", (block.arg_types, op.result_types), Region(block))
    attributes = {"number": IntegerAttr(len(_ORIGINALS), 64)}
    _ORIGINALS.append(ModuleOp([function]))
    guest = UnregisteredOp.with_name("guest.on_tensors")
    Rewriter.replace_op(
        op, guest.create(operands=inputs, result_types=op.result_types, attributes=attributes)
    )


def generate_tensor_program(seed):
    return generate_program(("tensor", "graph", "focused-tensor")[seed % 3], seed)


def check_with_hooks(program, seed) -> int:
    """Replaces random ops of `program` and checks the results. Returns the number replaced."""
    oracle, random = Oracle(program), Random(seed)
    _ORIGINALS.clear()
    for op in [op for op in oracle.module.walk() if _is_replaceable(op) and random.random() < 0.6]:
        _replace(op)
    with annotate_errors("with foreign ops"):
        oracle.check_builds([("debug", True)])
    return len(_ORIGINALS)
