"""Rebuilds a function's regions and control flow on memrefs."""

from collections.abc import Sequence
from itertools import starmap

from xdsl.dialects import arith, func, memref, tensor
from xdsl.dialects.builtin import DenseArrayBase, IndexType, i32
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.shapes import get_static_shape
from memplan.dialects.traversal import get_dialect_name, get_operands
from memplan.dialects.values import is_tensor
from memplan.interfaces.bufferizable import get_destination_operands
from memplan.interfaces.control_flow import Control, Operand, compute_reverse_postorder, is_control
from memplan.interfaces.foreign import get_bufferization_hook
from memplan.interfaces.shapes import get_integer_array
from memplan.passes.memref_types import StridedBuffer, infer_common_type, to_identity_memref_type
from memplan.passes.shaped_ops import get_shaped_type
from memplan.passes.tensor.bufferize.buffers import BlockBuilder, BufferizationState
from memplan.passes.tensor.bufferize.constants import ConstantGlobals
from memplan.passes.tensor.bufferize.decide import Decisions
from memplan.passes.tensor.bufferize.rewrite import REWRITES
from memplan.passes.tensor.bufferize.spaces import TensorSpaces
from memplan.passes.tensor.bufferize.uses import collect_iter_args

_SEGMENT_SIZES = "operandSegmentSizes"

PendingExit = tuple[BlockBuilder, Operation]
"""The builder of a rebuilt block, and the old region terminator that it still has to emit."""


def rewrite_body(
    function: func.FuncOp, decisions: Decisions, sizes: Sizes, constants: ConstantGlobals
) -> Region:
    """Returns a new body for `function` that uses memrefs in place of tensors."""
    state = BufferizationState(decisions, sizes, constants, TensorSpaces(function))
    return _rewrite_region(state, function.body, None)


def _rewrite_region(state: BufferizationState, old: Region, outer: BlockBuilder | None) -> Region:
    region, pending_exits = _rewrite_region_without_exits(state, old, outer)
    for block, terminator in pending_exits:
        _rewrite_with_identity_layouts(block, terminator)
    return region


def _rewrite_region_without_exits(
    state: BufferizationState,
    old: Region,
    outer: BlockBuilder | None,
    argument_overrides: dict[SSAValue, StridedBuffer | Attribute] | None = None,
) -> tuple[Region, list[PendingExit]]:
    """Rebuilds `old` except for the terminators that leave it, which are returned with the region.

    `argument_overrides` maps a block argument to its new type, or to a buffer that replaces it.
    """
    argument_overrides, owner = argument_overrides or {}, old.parent
    assert owner is not None
    blocks = compute_reverse_postorder(old)
    state.blocks |= {block: Block() for block in blocks}
    region = Region([state.blocks[block] for block in blocks])
    pending_exits: list[PendingExit] = []
    for block in blocks:
        new = state.blocks[block]
        builder = BlockBuilder(state, new, owner, outer)
        if block.prev_block is None:
            outer = builder  # the entry block dominates the others
        else:
            new.name_hint = block.name_hint
        for argument in block.args:
            target = argument_overrides.get(argument, state.spaces.get_memref_type(argument))
            if not isinstance(target, StridedBuffer):
                target = new.insert_arg(target, len(new.args), argument.location)
                target.name_hint = argument.name_hint
            builder.bind(argument, target)
        for op in block.ops:
            if op.next_op is None and not op.successors and op.name not in REWRITES:
                pending_exits.append((builder, op))
            elif op not in state.decisions.uses.dead_ops:
                _rewrite_op(builder, op)
    return region, pending_exits


def _rewrite_op(block: BlockBuilder, op: Operation) -> None:
    block.origin = op
    has_tensors = any(map(is_tensor, (*get_operands(op), *op.results)))
    if has_tensors and op.name in REWRITES:
        new = REWRITES[op.name](block, op)
        if new is not None and op.results:
            block.bind(op.results[0], new)
    elif has_tensors and (bufferize := get_bufferization_hook(op)):
        operand_types = (
            (operand, block.state.spaces.get_memref_type(operand.value))
            for operand in _list_operands(op)
        )
        operands, results = (
            list(starmap(block.convert_operand, operand_types)),
            list(map(block.allocate_like, op.results)),
        )
        block.insert(bufferize(op, operands, results))
        for pair in zip(op.results, results):
            block.bind(*pair)
    elif has_tensors and is_control(op, Control.CARRYING_LOOP):
        _rewrite_loop(block, op)
    elif has_tensors and isinstance(op, arith.SelectOp):
        _rewrite_select(block, op)
    elif has_tensors and is_control(op, Control.BRANCH):
        _rewrite_branch(block, op)
    elif get_dialect_name(op) == "linalg" and has_tensors:
        _rewrite_linalg_op(block, op)
    else:
        _rewrite_with_identity_layouts(block, op)
    if type(op) in (tensor.DimOp, memref.DimOp) or (
        op.results and _is_empty_tensor_size(op.results[0])
    ):
        block.writer.register_value(
            block.sizes.infer_value(op.results[0]), block.state.values[op.results[0]]
        )


def _is_empty_tensor_size(value: SSAValue) -> bool:
    """Returns whether `value` is a dynamic size operand of a `tensor.empty`."""
    users = (use.operation for use in value.uses)
    return type(value.type) is IndexType and tensor.EmptyOp in map(type, users)


def _clone_op(
    block: BlockBuilder,
    op: Operation,
    operands: Sequence[SSAValue],
    result_types: Sequence[Attribute] = (),
    regions: Sequence[Region] = (),
) -> Operation:
    """Clones `op` with new operands, types and regions. Dropped operands must be in its last
    segment.
    """
    properties = dict(op.properties)
    if _SEGMENT_SIZES in properties and len(operands) < len(op.operands):
        *leading, _ = get_integer_array(op, _SEGMENT_SIZES)
        properties[_SEGMENT_SIZES] = DenseArrayBase.from_list(
            i32, [*leading, len(operands) - sum(leading)]
        )
    block.origin = op
    return block.insert(
        op.create(
            operands=operands,
            result_types=result_types,
            properties=properties,
            attributes=op.attributes,
            successors=[block.state.blocks[successor] for successor in op.successors],
            regions=regions,
        )
    )


def _list_operands(op: Operation) -> list[Operand]:
    return [Operand(op, position) for position in range(len(op.operands))]


def _bind_results(block: BlockBuilder, old: Sequence[SSAValue], new: Operation) -> None:
    for result, value in zip(old, new.results, strict=True):
        value.name_hint = result.name_hint
        block.bind(result, value)


def _rewrite_with_identity_layouts(block: BlockBuilder, op: Operation) -> None:
    """Rewrites a call, return, jump or tensor-free op, giving every buffer the identity layout."""
    block.origin = op
    if op.name == "scf.forall.in_parallel":
        for insert in op.regions[0].ops:
            _rewrite_op(block, insert)
        regions = [Region(Block())]
    else:
        regions = [_rewrite_region(block.state, region, block) for region in op.regions]
    operands = [block.convert_operand(operand) for operand in _list_operands(op)]
    types = [to_identity_memref_type(type) for type in op.result_types]
    _bind_results(block, op.results, _clone_op(block, op, operands, types, regions))


def _rewrite_linalg_op(block: BlockBuilder, op: Operation) -> None:
    outputs = [
        block.resolve_buffer(*pair) for pair in zip(get_destination_operands(op), op.results)
    ]
    inputs = map(block.resolve_operand, _list_operands(op)[: len(op.operands) - len(outputs)])
    regions = [_rewrite_region(block.state, region, block) for region in op.regions]
    _clone_op(block, op, [*inputs, *(output.value for output in outputs)], regions=regions)
    for result, output in zip(op.results, outputs):
        block.bind(result, output)


def _compute_joined_type(result: SSAValue, buffers: Sequence[StridedBuffer]) -> Attribute:
    """Returns the common memref type of `buffers`, or the default type if their memory spaces
    differ.
    """
    types = [get_shaped_type(buffer.value) for buffer in buffers]
    if len({type.memory_space for type in types}) > 1:
        return to_identity_memref_type(result.type)
    return infer_common_type(types, get_static_shape(result))


def _rewrite_select(block: BlockBuilder, op: Operation) -> None:
    condition, *arms = _list_operands(op)
    type = _compute_joined_type(op.results[0], [block.resolve_buffer(arm) for arm in arms])
    operands = [
        block.resolve_operand(condition),
        *(block.convert_operand(arm, type) for arm in arms),
    ]
    _bind_results(block, op.results, _clone_op(block, op, operands, [type]))


def _strip_casts(value: SSAValue) -> SSAValue:
    while isinstance(value.owner, memref.CastOp):
        if not hasattr(value.owner.operands[0].type, "layout"):
            break
        value = value.owner.operands[0]
    return value


def _rewrite_branch(block: BlockBuilder, op: Operation) -> None:
    """Rewrites a branch op, dropping results for which all regions yield one outer buffer."""
    state = block.state
    rewritten = [_rewrite_region_without_exits(state, region, block) for region in op.regions]
    regions, pending_exits = (
        [region for region, _ in rewritten],
        [terminator for _, region_exits in rewritten for terminator in region_exits],
    )
    result_types: dict[int, Attribute] = {}
    outer_buffers: dict[SSAValue, StridedBuffer] = {}
    for index, result in enumerate(op.results):
        if not is_tensor(result):
            result_types[index] = result.type
            continue
        buffers = [state.buffers[terminator.operands[index]] for _, terminator in pending_exits]
        first, *others = dict.fromkeys(_strip_casts(buffer.value) for buffer in buffers)
        if others or any(region.is_ancestor(first.owner) for region in regions):
            result_types[index] = _compute_joined_type(result, buffers)
        else:
            outer_buffers[result] = StridedBuffer(first, buffers[0].strides)
    for arm, terminator in pending_exits:
        _clone_op(
            arm,
            terminator,
            [
                arm.convert_operand(Operand(terminator, index), type)
                for index, type in result_types.items()
            ],
        )
    operands = [state.values[operand] for operand in op.operands]
    new = _clone_op(block, op, operands, list(result_types.values()), regions)
    _bind_results(block, [op.results[index] for index in result_types], new)
    for result, buffer in outer_buffers.items():
        block.bind(result, buffer)


def _rewrite_loop(block: BlockBuilder, op: Operation) -> None:
    """Rewrites a loop, dropping the iteration arguments whose buffer is loop-invariant."""
    state = block.state
    invariant = [
        iter_arg
        for iter_arg in collect_iter_args(op)
        if iter_arg.argument in state.decisions.invariant_arguments
    ]
    buffers: dict[SSAValue, StridedBuffer | Attribute] = {
        iter_arg.argument: block.resolve_buffer(iter_arg.initial, iter_arg.argument)
        for iter_arg in invariant
    }
    dropped = {operand for iter_arg in invariant for operand in (iter_arg.initial, iter_arg.next)}
    operands = [
        block.convert_operand(operand) for operand in _list_operands(op) if operand not in dropped
    ]
    region, [(body, terminator)] = _rewrite_region_without_exits(
        state, op.regions[0], block, buffers
    )
    regions = [region]
    if is_control(op, Control.WHILE):
        results = _rewrite_while_condition(body, terminator, regions[0])
        argument_overrides = dict[SSAValue, StridedBuffer | Attribute](
            zip(op.regions[1].block.args, results)
        )
        region, [(body, terminator)] = _rewrite_region_without_exits(
            state, op.regions[1], block, argument_overrides
        )
        regions.append(region)
    else:
        arguments = op.regions[0].block.args[len(op.regions[0].block.args) - len(op.results) :]
        results = [
            buffers.get(argument, state.spaces.get_memref_type(argument)) for argument in arguments
        ]
    if is_control(op, Control.FORALL):
        _rewrite_with_identity_layouts(body, terminator)
    else:
        _clone_op(
            body,
            terminator,
            [body.convert_operand(o) for o in _list_operands(terminator) if o not in dropped],
        )
    result_types = {
        r: type for r, type in zip(op.results, results) if not isinstance(type, StridedBuffer)
    }
    _bind_results(
        block,
        list(result_types),
        _clone_op(block, op, operands, list(result_types.values()), regions),
    )
    for result, buffer in zip(op.results, results):
        if isinstance(buffer, StridedBuffer):
            block.bind(result, buffer)


def _rewrite_while_condition(
    block: BlockBuilder, op: Operation, region: Region
) -> list[StridedBuffer | Attribute]:
    """Emits the `scf.condition` that ends `region`, without forwarding buffers defined outside it.

    Returns, for each original forwarded value, that outer buffer or else the new value's type.
    """
    condition, *passed = (block.state.values[operand] for operand in op.operands)
    results: list[StridedBuffer | Attribute] = []
    for old, new in zip(op.operands[1:], passed):
        is_outer = is_tensor(old) and not region.is_ancestor(_strip_casts(new).owner)
        results.append(
            StridedBuffer(_strip_casts(new), block.state.buffers[old].strides)
            if is_outer
            else new.type
        )
    forwarded = [
        new for new, result in zip(passed, results) if not isinstance(result, StridedBuffer)
    ]
    _clone_op(block, op, [condition, *forwarded])
    return results
