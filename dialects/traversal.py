"""Fast traversal and copying of ops, for the loops that dominate compile time."""

from functools import cache

from xdsl.ir import Block, Operation, Region, SSAValue


def get_operands(op: Operation) -> tuple[SSAValue, ...]:
    """Returns the operands of `op` as a tuple."""
    return (*op.operands,)


def walk_ops(root: Operation | Region | Block) -> list[Operation]:
    """Returns `list(root.walk())`, four times faster because it creates no generator per level."""
    ops: list[Operation] = []
    if type(root) is Block:
        _append_block_ops(root, ops)
    elif type(root) is Region:
        _append_region_ops(root, ops)
    else:
        ops.append(root)  # pyright: ignore[reportArgumentType]
        for region in ops[0].regions:
            _append_region_ops(region, ops)
    return ops


def _append_region_ops(region: Region, ops: list[Operation]) -> None:
    block = region.first_block
    while block is not None:
        _append_block_ops(block, ops)
        block = block.next_block


def _append_block_ops(block: Block, ops: list[Operation]) -> None:
    op = block.first_op
    while op is not None:
        ops.append(op)
        for region in op.regions:
            _append_region_ops(region, ops)
        op = op.next_op


def copy_op(op: Operation, value_map: dict[SSAValue, SSAValue]) -> Operation:
    """Returns a copy of `op`, whose regions must have one block each. Faster than `clone`.

    `value_map` must map every value that `op` uses. The copied values are added to it.
    """
    copy = op.create(
        operands=[value_map[operand] for operand in op.operands],
        result_types=op.result_types,
        properties=op.properties,
        attributes=op.attributes,
        location=op.location,
        regions=[Region(copy_block(region.block, value_map)) for region in op.regions],
    )
    value_map.update(zip(op.results, copy.results))
    return copy


def copy_block(block: Block, value_map: dict[SSAValue, SSAValue]) -> Block:
    """Returns a copy of `block`, using and extending `value_map` as `copy_op` does."""
    copy = Block(arg_types=block.arg_types)
    value_map.update(zip(block.args, copy.args))
    copy.add_ops([copy_op(op, value_map) for op in block.ops])
    return copy


def get_dialect_name(op: Operation) -> str:
    return _parse_dialect_name(op.name)


@cache
def _parse_dialect_name(op_name: str) -> str:
    return op_name.partition(".")[0]
