"""The `Behaviour` of MLIR's `async` ops: tasks, tokens, values, groups and coroutines."""

from collections.abc import Sequence

from xdsl.dialects import func
from xdsl.dialects.builtin import AnyFloat, ArrayAttr, DictionaryAttr, SymbolRefAttr, i1
from xdsl.ir import Operation, OpResult, SSAValue

from memplan.dialects.locations import create_error_at, get_op_name
from memplan.dialects.memory import CAPTURES
from memplan.dialects.traversal import walk_ops
from memplan.dialects.values import get_defining_block
from memplan.interfaces.behaviour import (
    Behaviour,
    Edge,
    Regions,
    Token,
    describe,
    filter_buffers,
)
from memplan.interfaces.control_flow import get_exit_terminators
from memplan.interfaces.standard import find_common_waits

_SUSPEND = "async.coro.suspend"


def is_coroutine(function: func.FuncOp) -> bool:
    """Whether `function` may return to its caller and be resumed later."""
    terminators = (block.last_op for block in function.body.blocks)
    return any(op is not None and get_op_name(op) == _SUSPEND for op in terminators)


@describe("async.execute")
def _describe_execute(op: Operation) -> Behaviour:
    """The body runs once, after its operands. It has ended when any one result is ready."""
    if not op.results or [len(region.blocks) for region in op.regions] != [1]:
        raise create_error_at(op, "expected async.execute to have a token result and one block")
    token, *values = op.results
    arguments = op.regions[0].block.args
    aliases: list[Edge] = [(value, token) for value in values]
    aliases += zip(values, _get_yielded_values(op))
    for argument, operand in zip(reversed(arguments), reversed(op.operands)):
        aliases += _unwrap_value(argument, operand)
    return Behaviour(
        aliases=aliases,
        starts=Token(token),
        equivalent_tokens=values,
        may_detach=True,
        awaits=[*(Token(value, drains=True) for value in op.operands), *find_common_waits(op)],
        regions=Regions.EXCLUSIVE,
    )


def _get_yielded_values(execute: Operation) -> Sequence[SSAValue]:
    return [value for terminator in get_exit_terminators(execute) for value in terminator.operands]


def _unwrap_value(payload: SSAValue, wrapper: SSAValue) -> list[Edge]:
    """The aliases of `payload`, which is the content of the `!async.value` `wrapper`."""
    if (
        isinstance(wrapper, OpResult)
        and get_op_name(wrapper.op) == "async.execute"
        and wrapper.index
    ):
        yielded = _get_yielded_values(wrapper.op)[wrapper.index - 1 : wrapper.index]
        return [(payload, value) for value in yielded]
    return [] if payload.type == i1 or isinstance(payload.type, AnyFloat) else [(payload, wrapper)]


@describe("async.await", "async.await_all", "async.runtime.await")
def _describe_await(op: Operation) -> Behaviour:
    return Behaviour(
        aliases=_describe_load(op).aliases,
        awaits=[Token(value, drains=True) for value in op.operands],
    )


@describe("async.runtime.load")
def _describe_load(op: Operation) -> Behaviour:
    pairs = zip(op.results, op.operands)
    return Behaviour(aliases=[edge for pair in pairs for edge in _unwrap_value(*pair)])


@describe("async.runtime.store")
def _describe_store(op: Operation) -> Behaviour:
    return Behaviour(captures=op.operands[:1])


@describe("async.create_group", "async.runtime.create_group")
def _describe_create_group(op: Operation) -> Behaviour:
    """A group is a tag, and this one is distinct from every other."""
    return Behaviour(allocates=op.results)


@describe("async.add_to_group", "async.runtime.add_to_group")
def _describe_add_to_group(op: Operation) -> Behaviour:
    if len(op.operands) != 2:
        raise create_error_at(
            op, f"expected 2 operands of {get_op_name(op)}, got {len(op.operands)}"
        )
    member, group = op.operands
    return Behaviour(awaits=[Token(member)], starts=Token(group))


@describe("async.call")
def _describe_call(op: Operation) -> Behaviour:
    """A value that the callee returns may hold an operand or a new buffer."""
    if not op.results:
        raise create_error_at(op, "expected async.call to return a token or a value, got no result")
    token, *values = op.results
    buffers = filter_buffers(op.operands)
    return Behaviour(
        reads=buffers,
        writes=buffers,
        allocates=op.results,
        aliases=[
            *((value, token) for value in values),
            *((result, buffer) for result in op.results for buffer in buffers),
        ],
        captures=_get_declared_captures(op),
        starts=Token(token),
        equivalent_tokens=values,
        may_detach=True,
    )


def _get_declared_captures(call: Operation) -> list[SSAValue]:
    """The operands whose parameters in the `async.func` are marked `memory.captures`."""
    callee, scope = call.get_attr_or_prop("callee"), call.parent
    name = callee.root_reference if isinstance(callee, SymbolRefAttr) else None
    while name is not None and scope is not None:
        for op in (op for op in scope.ops if get_op_name(op) == "async.func"):
            attributes = op.get_attr_or_prop("arg_attrs")
            if op.get_attr_or_prop("sym_name") == name and isinstance(attributes, ArrayAttr):
                return [
                    operand
                    for operand, entry in zip(call.operands, attributes.data)
                    if isinstance(entry, DictionaryAttr) and CAPTURES in entry.data
                ]
        scope = scope.parent_block()
    return []


@describe(_SUSPEND)
def _describe_suspend(op: Operation) -> Behaviour:
    """The function returns through one successor and is later resumed at another.

    So every value that crosses a block boundary may be used after the return.
    """
    region = op.parent_region()
    assert region is not None
    return Behaviour(
        captures=list(
            dict.fromkeys(
                value
                for block in region.blocks
                for user in walk_ops(block)
                for value in user.operands
                if user.successors or not block.is_ancestor(get_defining_block(value))
            )
        )
    )


@describe(
    "async.coro.begin",
    "async.coro.end",
    "async.coro.free",
    "async.coro.id",
    "async.coro.save",
    "async.return",
    "async.runtime.add_ref",
    "async.runtime.await_and_resume",
    "async.runtime.create",
    "async.runtime.drop_ref",
    "async.runtime.is_error",
    "async.runtime.num_worker_threads",
    "async.runtime.resume",
    "async.runtime.set_available",
    "async.runtime.set_error",
    "async.yield",
)
def _describe_bookkeeping(op: Operation) -> Behaviour:
    return Behaviour()
