"""The `Behaviour` of the standard ops, registered through the same hooks as that of foreign ops."""

from collections.abc import Iterable, Iterator, Sequence

from xdsl.dialects import affine, arith, func, memref, scf
from xdsl.dialects.builtin import IntegerAttr
from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.ir.affine import AffineConstantExpr

from memplan.dialects.memory import CAPTURES
from memplan.dialects.standard.func import find_callee
from memplan.dialects.standard.memref_dma import split_dma_operands
from memplan.dialects.structured import as_structured
from memplan.dialects.traversal import get_dialect_name, get_operands
from memplan.interfaces.behaviour import (
    Behaviour,
    Edge,
    Regions,
    Token,
    behaviour_of,
    describe,
    filter_buffers,
    is_buffer,
    may_be_handle,
)
from memplan.interfaces.control_flow import (
    Control,
    get_exit_terminators,
    get_successor_operands,
    is_control,
)


@describe("memref.alloc", "memref.alloca", "memory.alloc_storage")
def _describe_alloc(op: Operation) -> Behaviour:
    return Behaviour(allocates=op.results)


@describe("memref.dealloc")
def _describe_dealloc(op: Operation) -> Behaviour:
    return Behaviour(frees=op.operands[:1])


@describe("bufferization.dealloc")
def _describe_conditional_dealloc(op: Operation) -> Behaviour:
    buffers = filter_buffers(op.operands)
    return Behaviour(frees=buffers[: len(buffers) - len(op.results)])


@describe("memref.realloc")
def _describe_realloc(op: Operation) -> Behaviour:
    return Behaviour(reads=op.operands[:1], frees=op.operands[:1], allocates=op.results)


@describe("bufferization.clone")
def _describe_clone(op: Operation) -> Behaviour:
    return Behaviour(reads=op.operands[:1], allocates=op.results)


@describe(
    "memory.alloc_tensor",
    "memref.assume_alignment",
    "memref.cast",
    "memref.collapse_shape",
    "memref.expand_shape",
    "memref.extract_strided_metadata",
    "memref.memory_space_cast",
    "memref.reinterpret_cast",
    "memref.subview",
    "memref.transpose",
    "memref.view",
    "vector.type_cast",
)
def _describe_view(op: Operation) -> Behaviour:
    return Behaviour(aliases=[(result, op.operands[0]) for result in op.results[:1]])


@describe("memref.reshape")
def _describe_reshape(op: Operation) -> Behaviour:
    return Behaviour(reads=op.operands[1:], aliases=[(op.results[0], op.operands[0])])


@describe("builtin.unrealized_conversion_cast")
def _describe_conversion_cast(op: Operation) -> Behaviour:
    """A buffer that is cast to a non-buffer type cannot be tracked, so it counts as captured."""
    sources, views = filter_buffers(op.operands), filter_buffers(op.results)
    untracked = sources if len(views) < len(op.results) else ()
    return Behaviour(aliases=[(view, s) for view in views for s in sources], captures=untracked)


@describe("arith.select")
def _describe_select(op: Operation) -> Behaviour:
    return Behaviour(aliases=[(op.results[0], choice) for choice in op.operands[1:]])


@describe(
    "affine.yield",
    "func.func",
    "func.return",
    "linalg.index",
    "linalg.yield",
    "memory.kill_object",
    "memref.dim",
    "memref.get_global",
    "memref.prefetch",
    "memref.rank",
    "scf.yield",
)
def _describe_no_access(op: Operation) -> Behaviour:
    return Behaviour()


@describe(
    "affine.load",
    "affine.vector_load",
    "memref.load",
    "vector.expandload",
    "vector.gather",
    "vector.load",
    "vector.maskedload",
    "vector.transfer_read",
)
def _describe_load(op: Operation) -> Behaviour:
    return Behaviour(reads=filter_buffers(op.operands))


@describe(
    "affine.store",
    "affine.vector_store",
    "memref.store",
    "vector.compressstore",
    "vector.maskedstore",
    "vector.scatter",
    "vector.store",
    "vector.transfer_write",
)
def _describe_store(op: Operation) -> Behaviour:
    buffers = filter_buffers(op.operands)
    return Behaviour(writes=buffers[-1:], captures=buffers[:-1])


@describe("memref.atomic_rmw", "memref.generic_atomic_rmw")
def _describe_atomic_update(op: Operation) -> Behaviour:
    buffers = filter_buffers(op.operands)
    return Behaviour(reads=buffers, writes=buffers, regions=Regions.REPEATED)


@describe("memref.copy")
def _describe_copy(op: Operation) -> Behaviour:
    return Behaviour(reads=op.operands[:1], writes=op.operands[1:], overwrites=op.operands[1:])


@describe("memref.extract_aligned_pointer_as_index")
def _describe_pointer_extraction(op: Operation) -> Behaviour:
    return Behaviour(captures=op.operands[:1])


@describe("memref.dma_start")
def _describe_dma_start(op: memref.DmaStartOp) -> Behaviour:
    operands = split_dma_operands(op)
    token = Token(operands.tag, tuple(operands.tag_indices))
    return Behaviour(reads=[operands.source], writes=[operands.target, operands.tag], starts=token)


@describe("memref.dma_wait")
def _describe_dma_wait(op: memref.DmaWaitOp) -> Behaviour:
    return Behaviour(reads=[op.tag], awaits=[Token(op.tag, tuple(op.tag_indices))])


@describe("linalg.*")
def _describe_linalg_op(op: Operation) -> Behaviour:
    buffers = filter_buffers(get_operands(op))
    linalg_op = as_structured(op) if buffers else None
    if linalg_op is None:
        return Behaviour(reads=buffers, writes=buffers)
    accumulators = linalg_op.body.args[len(linalg_op.inputs) :]
    updated = [output for output, old in zip(linalg_op.outputs, accumulators) if old.first_use]
    return Behaviour(
        reads=filter_buffers([*linalg_op.inputs, *updated]),
        writes=filter_buffers(linalg_op.outputs),
    )


@describe("func.call")
def _describe_call(op: func.CallOp) -> Behaviour:
    callee = find_callee(op)
    return describe_call_from_signature(op, callee if isinstance(callee, func.FuncOp) else None)


def describe_call_from_signature(call: Operation, callee: func.FuncOp | None) -> Behaviour:
    """Returns the behavior of `call` from the signature of `callee`, and the waits in its body."""
    buffers = filter_buffers(call.operands)
    attrs = callee.arg_attrs.data if callee and callee.arg_attrs else ()
    return Behaviour(
        reads=buffers,
        writes=buffers,
        aliases=[(result, s) for result in call.results if may_be_handle(result) for s in buffers],
        captures=[value for value, attr in zip(call.operands, attrs) if CAPTURES in attr.data],
        awaits=list(_find_callee_waits(call, callee)) if callee and callee.body.blocks else (),
    )


_ACTIVE_CALLEES: set[Operation] = set()
"""The callees that are currently being analyzed. This guards against infinite recursion."""


def _find_callee_waits(call: Operation, callee: func.FuncOp) -> Iterator[Token]:
    """Yields the tokens and tags among the operands of `call` that `callee` always awaits."""
    if len(callee.body.blocks) > 1 or callee in _ACTIVE_CALLEES:
        return
    block, operand_by_argument = (
        callee.body.block,
        dict[SSAValue, SSAValue](zip(callee.args, call.operands)),
    )
    _ACTIVE_CALLEES.add(callee)
    try:
        uses = (use for argument in callee.args if may_be_handle(argument) for use in argument.uses)
        users = dict.fromkeys(block.find_ancestor_op_in_block(use.operation) for use in uses)
        behaviours = [behaviour_of(op) for op in users if op and get_dialect_name(op) != "linalg"]
        tokens = [
            token for behaviour in behaviours if not behaviour.starts for token in behaviour.awaits
        ]
        # Work that the callee itself starts could consume the wait on a tag.
        shares_tags = any(map(_is_tag, tokens)) and any(
            isinstance(op, func.CallOp) or behaviour_of(op).starts for op in callee.walk()
        )
    finally:
        _ACTIVE_CALLEES.remove(callee)
    for token in (candidate for candidate in tokens if not (shares_tags and _is_tag(candidate))):
        has_known_indices = all(
            i in operand_by_argument or isinstance(i.owner, arith.ConstantOp) for i in token.indices
        )
        if token.value in operand_by_argument and has_known_indices:
            indices = tuple(operand_by_argument.get(index, index) for index in token.indices)
            yield Token(operand_by_argument[token.value], indices, token.drains)


def _is_tag(token: Token) -> bool:
    return bool(token.indices) or is_buffer(token.value) or not may_be_handle(token.value)


def find_common_waits(op: Operation) -> list[Token]:
    """Returns the tokens from outside `op` that every one of its regions awaits.

    Tags are excluded, because the tag analysis counts each wait at its own position.
    """
    common: list[Token] | None = None
    for region in op.regions:
        ops = region.ops if len(region.blocks) == 1 else ()
        candidates = (
            inner
            for inner in ops
            if is_control(inner, Control.BRANCH)
            or any(not _is_tag(Token(v)) for v in inner.operands)
        )
        waits = (
            behaviour.awaits for behaviour in map(behaviour_of, candidates) if not behaviour.starts
        )
        region_tokens = [token for tokens in waits for token in tokens if not _is_tag(token)]
        if not (common := [token for token in region_tokens if common is None or token in common]):
            break
    return [token for token in common or () if not op.is_ancestor(token.value.owner)]


@describe("affine.if", "memref.alloca_scope", "scf.execute_region", "scf.if", "scf.index_switch")
def _describe_branch(op: Operation) -> Behaviour:
    forwards = _build_edges(
        [op.results], [terminator.operands for terminator in get_exit_terminators(op)]
    )
    return Behaviour(forwards=forwards, awaits=find_common_waits(op), regions=Regions.EXCLUSIVE)


@describe("scf.for", "affine.for")
def _describe_counted_loop(op: Operation) -> Behaviour:
    body = op.regions[0].block
    initial = op.operands[len(op.operands) - len(op.results) :]
    yielded = body.last_op.operands if body.last_op else ()
    forwards = _build_edges([body.args[1:]], [initial, yielded])
    forwards += _build_edges(
        [op.results], [yielded] if _has_positive_trip_count(op) else [initial, yielded]
    )
    return Behaviour(forwards=forwards, regions=Regions.REPEATED)


def _has_positive_trip_count(loop: Operation) -> bool:
    match loop:
        case scf.ForOp(
            lb=OpResult(op=arith.ConstantOp(value=IntegerAttr() as lower)),
            ub=OpResult(op=arith.ConstantOp(value=IntegerAttr() as upper)),
        ):
            return 0 <= lower.value.data < upper.value.data
        case affine.ForOp():
            match loop.lowerBoundMap.data.results, loop.upperBoundMap.data.results:
                case [AffineConstantExpr(first)], [AffineConstantExpr(last)]:
                    return first < last
    return False


@describe("scf.while")
def _describe_while(op: scf.WhileOp) -> Behaviour:
    condition, yield_op = get_exit_terminators(op)
    forwards = _build_edges([op.before_region.block.args], [op.operands, yield_op.operands])
    forwards += _build_edges([op.after_region.block.args, op.results], [condition.operands[1:]])
    return Behaviour(forwards=forwards, regions=Regions.REPEATED)


@describe("scf.parallel", "scf.forall", "affine.parallel")
def _describe_parallel_loop(op: Operation) -> Behaviour:
    if not filter_buffers(op.results):
        return Behaviour(regions=Regions.PARALLEL)
    reduced = [value for terminator in get_exit_terminators(op) for value in terminator.operands]
    sources = filter_buffers([*op.operands, *reduced])
    aliases = [(result, source) for result in filter_buffers(op.results) for source in sources]
    return Behaviour(aliases=aliases, captures=sources, regions=Regions.PARALLEL)


@describe(
    "memref_stream.generic",
    "omp.loop_nest",
    "omp.parallel",
    "omp.simd",
    "omp.wsloop",
    "tensor.generate",
    "tensor.pad",
    "vector.mask",
)
def _describe_synchronous_regions(op: Operation) -> Behaviour:
    """The regions complete before `op` does. A block argument may alias any operand."""
    buffers = filter_buffers(op.operands)
    arguments = filter_buffers(a for region in op.regions for b in region.blocks for a in b.args)
    aliases = [(argument, buffer) for argument in arguments for buffer in buffers]
    return Behaviour(reads=buffers, writes=buffers, aliases=aliases, regions=Regions.PARALLEL)


@describe("cf.br", "cf.cond_br", "cf.switch")
def _describe_jump(op: Operation) -> Behaviour:
    successors = get_successor_operands(op)
    return Behaviour(
        forwards=[edge for block, values in successors for edge in zip(block.args, values)]
    )


def _build_edges(
    targets: Iterable[Sequence[SSAValue]], sources: Sequence[Sequence[SSAValue]]
) -> list[Edge]:
    """Pairs each list in `targets` with each list in `sources`, element by element."""
    return [
        edge
        for values in targets
        for source_values in sources
        for edge in zip(values, source_values)
    ]
