"""Lowers structured control flow to `cf` branches, for native code and for the bytecode."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import islice
from math import inf
from typing import Any

from xdsl.dialects import affine, arith, cf, memref
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    AffineMapAttr,
    AnyFloat,
    FloatAttr,
    IndexType,
    IntegerAttr,
    i1,
)
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.ir.affine import AffineConstraintKind, AffineExpr, AffineMap

from memplan.analysis.sizes.induction_variables import is_unsigned
from memplan.codegen.state_writes import WRITES_STATE
from memplan.dialects.locations import inherit_location

type Values = Sequence[SSAValue]
type Bounds = Sequence[tuple[SSAValue, SSAValue, SSAValue]]

INDEX = IndexType()

# The op and the identity of each MLIR AtomicRMWKind, in order. For integers, an infinity stands for
# the type's minimum or maximum.
_COMBINERS: tuple[tuple[Any, float], ...] = (
    *((arith.AddfOp, 0), (arith.AddiOp, 0), (arith.AndIOp, -1), (None, 0)),
    *((arith.MaximumfOp, -inf), (arith.MaxnumfOp, -inf), (arith.MaxSIOp, -inf), (arith.MaxUIOp, 0)),
    *((arith.MinimumfOp, inf), (arith.MinnumfOp, inf), (arith.MinSIOp, inf), (arith.MinUIOp, -1)),
    *((arith.MulfOp, 1), (arith.MuliOp, 1), (arith.OrIOp, 0), (arith.XOrIOp, 0)),
)


def lower_control_flow(
    region: Region, keep: Callable[[Operation], bool] = lambda op: False
) -> None:
    """Replaces the structured control flow in `region` with branches, except for the ops that
    `keep` accepts and the bodies of linalg ops.
    """
    pending = list(region.blocks)
    while pending:
        block = pending.pop()
        # Iterate in reverse, so that each split moves only the ops up to the previous split.
        for op in reversed(list(block.ops)):
            if op.name in _LOWERINGS and not keep(op):
                pending += _lower_op(op, block)


def _lower_op(op: Operation, block: Block) -> list[Block]:
    """Replaces `op` in `block` with its control-flow graph, and returns the new blocks."""
    assert op.next_op is not None
    continuation = block.split_before(op.next_op)
    builder = _CfgBuilder(op, block)
    builder.emit_jump(builder.create_block())
    results = _LOWERINGS[op.name](builder, op)
    builder.add_op(cf.BranchOp(continuation))
    for old, new in zip(op.results, results):
        old.replace_all_uses_with(new)
    block.erase_op(op, safe_erase=False)
    return builder.blocks


class _CfgBuilder:
    """Builds the blocks that replace `op`. `block` is the current insertion block."""

    def __init__(self, op: Operation, block: Block) -> None:
        self.op = op
        self.block = block
        self.blocks: list[Block] = []

    def add_op(self, op: Operation) -> Any:
        """Appends `op` with the replaced op's location, and returns its first result, if any."""
        inherit_location(op, self.op)
        self.block.add_op(op)
        return op.results[0] if op.results else None

    def emit_constant(self, value: float, value_type: Any = INDEX) -> SSAValue:
        """Emits the constant `value`. An infinity saturates to an integer type's signed range."""
        if isinstance(value_type, AnyFloat):
            return self.add_op(arith.ConstantOp(FloatAttr(value, value_type)))
        half = 1 << ((64 if value_type == INDEX else value_type.bitwidth) - 1)
        value = max(-half, min(value, half - 1)) if abs(value) == inf else value
        return self.add_op(arith.ConstantOp(IntegerAttr(int(value), value_type)))

    def apply_affine(
        self, results: Sequence[AffineExpr], affine_map: Any, operands: Values
    ) -> list[SSAValue]:
        """Emits an `affine.apply` for each of `results`, over the inputs of `affine_map`."""
        maps = (
            AffineMap(affine_map.num_dims, affine_map.num_symbols, (result,)) for result in results
        )
        return [
            self.add_op(affine.ApplyOp(operands, AffineMapAttr(result_map))) for result_map in maps
        ]

    def reduce_values(self, op_class: Any, values: Sequence[SSAValue]) -> SSAValue:
        return reduce(lambda left, right: self.add_op(op_class(left, right)), values)

    def create_block(self, types: Sequence[Attribute] = ()) -> Block:
        return self.append_block(Block(arg_types=types))

    def append_block(self, block: Block) -> Block:
        assert self.block.parent is not None
        self.block.parent.insert_block_after(block, self.blocks[-1] if self.blocks else self.block)
        self.blocks.append(block)
        return block

    def emit_jump(self, target: Block, values: Values = ()) -> None:
        """Emits a branch that passes `values` to `target`, and continues in `target`."""
        self.add_op(cf.BranchOp(target, *values))
        self.block = target

    def inline_region(self, region: Region, arguments: Values = ()) -> Values:
        """Inlines `region` with `arguments` at the insertion block, and returns the yielded
        values.
        """
        if not region.blocks:
            return ()
        blocks = [self.append_block(region.detach_block(block)) for block in list(region.blocks)]
        self.emit_jump(blocks[0], arguments)
        exits = [
            block.last_op for block in blocks if block.last_op and not block.last_op.successors
        ]
        merge_block = self.create_block(exits[0].operand_types if exits else self.op.result_types)
        for terminator in exits:
            assert terminator.parent is not None
            self.block, values = terminator.parent, tuple(terminator.operands)
            self.block.erase_op(terminator)
            self.emit_jump(merge_block, values)
        self.block = merge_block
        return merge_block.args

    def emit_if_chain(self, conditions: Values, regions: Sequence[Region]) -> Values:
        """Emits branches to the region of the first true condition, or else to the last of
        `regions`.
        """
        exits: list[tuple[Block, Values]] = []
        for condition, region in zip(conditions, regions):
            then_block, else_block = self.create_block(), self.create_block()
            self.add_op(cf.ConditionalBranchOp(condition, then_block, (), else_block, ()))
            self.block = then_block
            values = self.inline_region(region)
            exits.append((self.block, values))
            self.block = else_block
        values = self.inline_region(regions[-1])
        exits.append((self.block, values))
        merge_block = self.create_block(self.op.result_types)
        for self.block, values in exits:
            self.emit_jump(merge_block, values)
        return merge_block.args

    def emit_loop_nest(
        self, bounds: Bounds, carried: Values, body: Callable[[Values, Values], Values]
    ) -> Values:
        """Emits a loop nest over `bounds`, and returns the final loop-carried values.

        `body` takes the induction variables and the loop-carried values, which start as `carried`,
        and returns their next values.
        """
        if not bounds:
            return body((), carried)
        (lower, upper, step), inner_bounds = bounds[0], bounds[1:]
        is_positive = self.add_op(arith.CmpiOp(step, self.emit_constant(0, step.type), "sgt"))
        self.add_op(cf.AssertOp(is_positive, "expected a loop with a positive step"))
        types = [value.type for value in carried]
        preheader, body_block = self.block, self.create_block([lower.type, *types])
        induction_variable, self.block = body_block.args[0], body_block
        yielded = self.emit_loop_nest(
            inner_bounds,
            body_block.args[1:],
            lambda inner_variables, iter_args: body(
                (induction_variable, *inner_variables), iter_args
            ),
        )
        exit_block = self.create_block(types)
        # Compare the distance to the bound, since the next induction value may overflow.
        continues = self.add_op(
            arith.CmpiOp(self.add_op(arith.SubiOp(upper, induction_variable)), step, "ugt")
        )
        next_value = self.add_op(arith.AddiOp(induction_variable, step))
        self.add_op(
            cf.ConditionalBranchOp(
                continues, body_block, (next_value, *yielded), exit_block, yielded
            )
        )
        self.block = preheader
        enters = self.add_op(arith.CmpiOp(lower, upper, "ult" if is_unsigned(self.op) else "slt"))
        self.add_op(
            cf.ConditionalBranchOp(enters, body_block, (lower, *carried), exit_block, carried)
        )
        self.block = exit_block
        return exit_block.args

    def combine_values(self, kind: Any, old: SSAValue, new: SSAValue) -> SSAValue:
        """Emits the AtomicRMWKind `kind` on `old` and `new`."""
        combiner = _COMBINERS[kind.value.data][0]
        return self.add_op(combiner(old, new)) if combiner else new


def _lower_counted_loops(builder: _CfgBuilder, bounds: Bounds, carried: Values) -> Values:
    body = builder.op.regions[0]
    return builder.emit_loop_nest(
        bounds,
        carried,
        lambda induction_variables, iter_args: builder.inline_region(
            body, (*induction_variables, *iter_args)
        ),
    )


def _lower_while(builder: _CfgBuilder, op: Any) -> Values:
    header = builder.create_block(op.operand_types)
    builder.emit_jump(header, op.operands)
    condition, *forwarded = builder.inline_region(op.before_region, header.args)
    condition_block, body_block = builder.block, builder.create_block()
    builder.block = body_block
    builder.emit_jump(header, builder.inline_region(op.after_region, forwarded))
    exit_block = builder.create_block(op.result_types)
    builder.block = condition_block
    builder.add_op(cf.ConditionalBranchOp(condition, body_block, (), exit_block, forwarded))
    builder.block = exit_block
    return exit_block.args


def _lower_index_switch(builder: _CfgBuilder, op: Any) -> Values:
    cases = [builder.emit_constant(case) for case in op.cases.get_values()]
    matches = [builder.add_op(arith.CmpiOp(op.arg, case, "eq")) for case in cases]
    return builder.emit_if_chain(matches, [*op.case_regions, op.default_region])


def _lower_parallel(builder: _CfgBuilder, op: Any) -> Values:
    terminator = op.body.block.last_op
    reducers = [terminator.detach_region(region) for region in list(terminator.regions)]

    def emit_iteration(induction_variables: Values, accumulators: Values) -> Values:
        terms = builder.inline_region(op.body, induction_variables)
        return [
            builder.inline_region(reducer, pair)[0]
            for reducer, *pair in zip(reducers, accumulators, terms)
        ]

    return builder.emit_loop_nest(
        list(zip(op.lowerBound, op.upperBound, op.step)), op.initVals, emit_iteration
    )


def _lower_forall(builder: _CfgBuilder, op: Any) -> Values:
    dynamic = iter(op.operands)
    bounds = [
        [
            next(dynamic) if n == DYNAMIC_INDEX else builder.emit_constant(n)
            for n in static_values.get_values()
        ]
        for static_values in (
            op.properties[f"static{p}"] for p in ("LowerBound", "UpperBound", "Step")
        )
    ]
    return _lower_counted_loops(builder, list(zip(*bounds)), ())


def _lower_affine_for(builder: _CfgBuilder, op: Any) -> Values:
    lower, upper = op.lowerBoundMap.data, op.upperBoundMap.data
    first = builder.reduce_values(
        arith.MaxSIOp, builder.apply_affine(lower.results, lower, op.lowerBoundOperands)
    )
    end = builder.reduce_values(
        arith.MinSIOp, builder.apply_affine(upper.results, upper, op.upperBoundOperands)
    )
    return _lower_counted_loops(
        builder, [(first, end, builder.emit_constant(op.step.value.data))], op.inits
    )


def _lower_affine_if(builder: _CfgBuilder, op: Any) -> Values:
    integer_set = op.condition.data
    relations = {AffineConstraintKind.eq: "eq", AffineConstraintKind.le: "sle"}
    conditions = [builder.emit_constant(1, i1)]
    for constraint in integer_set.constraints:
        left, right = builder.apply_affine(
            (constraint.lhs, constraint.rhs), integer_set, op.operands
        )
        conditions.append(
            builder.add_op(arith.CmpiOp(left, right, relations.get(constraint.kind, "sge")))
        )
    return builder.emit_if_chain([builder.reduce_values(arith.AndIOp, conditions)], op.regions)


def _lower_affine_parallel(builder: _CfgBuilder, op: Any) -> Values:
    operands = iter(op.operands)

    def emit_bounds(affine_map: AffineMap, groups: Any, op_class: Any) -> list[SSAValue]:
        map_operands = list(islice(operands, affine_map.num_dims + affine_map.num_symbols))
        values = iter(builder.apply_affine(affine_map.results, affine_map, map_operands))
        return [
            builder.reduce_values(op_class, list(islice(values, count)))
            for count in groups.get_values()
        ]

    def emit_iteration(induction_variables: Values, accumulators: Values) -> Values:
        terms = builder.inline_region(op.body, induction_variables)
        return [
            builder.combine_values(*arguments)
            for arguments in zip(op.reductions, accumulators, terms)
        ]

    lower = emit_bounds(op.lowerBoundsMap.data, op.lowerBoundsGroups, arith.MaxSIOp)
    upper = emit_bounds(op.upperBoundsMap.data, op.upperBoundsGroups, arith.MinSIOp)
    steps = [builder.emit_constant(step.value.data) for step in op.steps]
    identities = [
        builder.emit_constant(_COMBINERS[kind.value.data][1], result_type)
        for kind, result_type in zip(op.reductions, op.result_types)
    ]
    return builder.emit_loop_nest(list(zip(lower, upper, steps)), identities, emit_iteration)


def _lower_atomic_rmw(builder: _CfgBuilder, op: Any) -> Values:
    """Lowers `op` to a non-atomic load and store, since parallel loops run sequentially."""
    old = builder.add_op(memref.LoadOp.get(op.memref, op.indices))
    new = (
        builder.inline_region(op.regions[0], [old])[0]
        if op.regions
        else builder.combine_values(op.kind, old, op.value)
    )
    builder.add_op(store := memref.StoreOp.get(new, op.memref, op.indices))
    if WRITES_STATE in op.attributes:
        store.attributes[WRITES_STATE] = op.attributes[WRITES_STATE]
    return [old]


_LOWERINGS: dict[str, Callable[[_CfgBuilder, Any], Values]] = {
    "affine.for": _lower_affine_for,
    "affine.if": _lower_affine_if,
    "affine.parallel": _lower_affine_parallel,
    "memref.alloca_scope": lambda builder, op: builder.inline_region(op.regions[0]),
    "memref.atomic_rmw": _lower_atomic_rmw,
    "memref.generic_atomic_rmw": _lower_atomic_rmw,
    "scf.execute_region": lambda builder, op: builder.inline_region(op.regions[0]),
    "scf.for": lambda builder, op: _lower_counted_loops(
        builder, [(op.lb, op.ub, op.step)], op.iter_args
    ),
    "scf.forall": _lower_forall,
    "scf.if": lambda builder, op: builder.emit_if_chain(op.operands, op.regions),
    "scf.index_switch": _lower_index_switch,
    "scf.parallel": _lower_parallel,
    "scf.while": _lower_while,
}
