"""The `Behaviour` of the ops in MLIR's `gpu` dialect that take buffers or tokens."""

from dataclasses import replace

from xdsl.dialects.builtin import DenseArrayBase
from xdsl.ir import Operation, SSAValue

from memplan.dialects.locations import get_op_name
from memplan.interfaces.behaviour import Behaviour, Token, describe, filter_buffers
from memplan.interfaces.foreign import describe_container

describe_container("gpu.launch")

_STREAM_SEGMENTS = {"gpu.launch": 11, "gpu.launch_func": 12}
"""The index of `asyncObject` in each op's `operandSegmentSizes`."""


def _is_token(value: SSAValue) -> bool:
    return str(value.type) == "!gpu.async.token"


def _get_stream(op: Operation) -> SSAValue | None:
    segments = op.get_attr_or_prop("operandSegmentSizes")
    index = _STREAM_SEGMENTS.get(get_op_name(op))
    if index is None or not isinstance(segments, DenseArrayBase):
        return None
    return op.operands[-1] if any(segments.get_values()[index:]) else None


def _describe_ordering(op: Operation) -> Behaviour:
    """An op runs after the tokens that it takes. It blocks unless it has a token or a stream."""
    stream = _get_stream(op)
    token = next(filter(_is_token, op.results), stream)
    return Behaviour(
        starts=None if token is None else Token(token),
        may_detach=True,
        awaits=[Token(value) for value in op.operands if value is not stream and _is_token(value)],
    )


@describe("gpu.launch", "gpu.launch_func", "gpu.memcpy", "gpu.memset", "gpu.wait")
def _describe_access(op: Operation) -> Behaviour:
    buffers = filter_buffers(op.operands)
    return replace(_describe_ordering(op), reads=buffers, writes=buffers)


@describe("gpu.alloc")
def _describe_alloc(op: Operation) -> Behaviour:
    return replace(_describe_ordering(op), allocates=filter_buffers(op.results))


@describe("gpu.dealloc")
def _describe_dealloc(op: Operation) -> Behaviour:
    return replace(_describe_ordering(op), frees=filter_buffers(op.operands))


@describe("gpu.barrier", "gpu.return", "gpu.terminator")
def _describe_no_access(op: Operation) -> Behaviour:
    return Behaviour()
