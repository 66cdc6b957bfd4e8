"""Emits the instructions for a kernel's expressions, at one register of a tile."""

from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from llvmlite import ir
from xdsl.dialects import cf
from xdsl.dialects.builtin import i32, i64

from memplan.analysis.nests.expressions import (
    Accumulator,
    Apply,
    Expression,
    IndexValue,
    Operator,
    get_literal_value,
    walk,
)
from memplan.analysis.nests.indices import Division, Index
from memplan.codegen.kernels.kernel import (
    Address,
    Argument,
    CheckedLoad,
    Load,
    StaticOrArgument,
    collect_dependent_loops,
)
from memplan.codegen.kernels.memory import load, offset_pointer, store
from memplan.codegen.kernels.schedule import Schedule
from memplan.codegen.scalars import emit_fault_condition, lower_scalar
from memplan.codegen.values import (
    I1,
    I32,
    Builder,
    Value,
    call_intrinsic,
    emit_splat,
    get_constant_value,
    get_index_type,
    get_storage_type,
    make_constant,
)
from memplan.target import Target


class TileRegister(NamedTuple):
    """One register of a tile: its offset from the tile's corner in each loop, and its mask of
    active lanes.
    """

    offsets: Mapping[int, int]
    mask: Value = None

    def merge_with(self, other: TileRegister) -> TileRegister:
        """Returns a register with the offsets of both this one and `other`, and the mask of
        either.
        """
        mask = other.mask if self.mask is None else self.mask
        return TileRegister({**self.offsets, **other.offsets}, mask)


@dataclass
class KernelContext:
    """The state that all emitters of one kernel share. `fail_if` emits a check with a message."""

    builder: Builder
    target: Target
    plan: Schedule
    arguments: Sequence[Value]
    fail_if: Callable[[Value, str], None]
    columns: int | None = None
    """A loop besides the vector loop whose tiles start at multiples of their size."""


def is_vector(value: Value) -> bool:
    return isinstance(value.type, ir.VectorType)


class Evaluator:
    """Emits expressions for the tile whose first iteration is `corner`.

    It caches the emitted values, so one instance is valid for one stretch of straight-line code.
    """

    def __init__(self, context: KernelContext, corner: Mapping[int, Value]) -> None:
        self.context = context
        self.builder = context.builder
        self.corner = corner
        self.lanes = context.plan.lanes
        self.vector = context.plan.vector if self.lanes > 1 else None
        self.index_llvm_type = get_index_type(context.target)
        self.cached_values: dict[Hashable, Value] = {}
        self._cached_steps: dict[Hashable, dict[int | None, int] | None] = {}

    def evaluate(
        self, root: Expression, register: TileRegister, carried: Sequence[Value] = ()
    ) -> Value:
        """Emits `root` at `register`, with `carried` as the accumulators. Returns a scalar if it is
        uniform across lanes, and a vector otherwise.
        """
        values: dict[Expression, Value] = {}
        intrinsic = self.context.target.integers.rounded_high_product if self.lanes == 4 else None
        for node in walk(root):
            if isinstance(node, Accumulator):
                values[node] = carried[node.output]
                continue
            operands = [values[child] for child in node.children]
            if (
                intrinsic
                and (pair := _match_rounded_high_product(node))
                and any(is_vector(values[x]) for x in pair)
            ):
                # LLVM drops the wide arithmetic that this leaves unused.
                factors = [*self.broadcast_together([values[x] for x in pair]), I32(0)]
                values[node] = call_intrinsic(self.builder, intrinsic, factors)
                continue
            key = self._make_cache_key(node, register, operands)
            if key not in self.cached_values:
                self.cached_values[key] = self._emit_node(node, operands, register)
            values[node] = self.cached_values[key]
        return values[root]

    def broadcast(self, value: Value) -> Value:
        """Returns `value` as a vector, splatting a scalar, unless the kernel is not vectorized."""
        if is_vector(value) or self.vector is None:
            return value
        if ("splat", id(value)) not in self.cached_values:
            self.cached_values["splat", id(value)] = (
                value,
                emit_splat(self.builder, value, self.lanes),
            )
        return self.cached_values["splat", id(value)][1]

    def evaluate_factor(self, root: Expression, register: TileRegister) -> Value:
        """Emits the multiplication operand `root` at `register` as a vector.

        A narrow float is broadcast before it is extended: x86 extends a scalar by merging it into a
        register, which is a false dependency on that register's last write.
        """
        if not isinstance(root, Apply) or root.name != "arith.extf":
            return self.broadcast(self.evaluate(root, register))
        narrow = self.broadcast(self.evaluate(root.operands[0], register))
        if (key := self._make_cache_key(root, register, [narrow])) not in self.cached_values:
            self.cached_values[key] = self.apply_operator(root, [narrow])
        return self.cached_values[key]

    def broadcast_together(self, values: Sequence[Value]) -> list[Value]:
        """Returns `values`, all broadcast to vectors if any is a vector."""
        return [self.broadcast(v) for v in values] if any(map(is_vector, values)) else list(values)

    def apply_operator(self, operation: Apply, operands: Sequence[Value]) -> Value:
        op = operation.operator.prototype
        return lower_scalar(self.builder, op, operands, self.context.target)[0]

    def store(self, address: Address, value: Value, register: TileRegister) -> None:
        value = self.broadcast(value) if self.vector in address.loops else value
        pointer = self.compute_pointer(address, register)
        store(self.builder, value, pointer, address.element, register.mask, self.context.target)

    def compute_pointer(self, address: Address, register: TileRegister) -> Value:
        """Returns the address of `register`'s lanes: one pointer if they are contiguous, else a
        vector of pointers.
        """
        stored = get_storage_type(address.element, self.context.target)
        steps = self._get_steps(address, register)
        if steps is not None and steps.get(self.vector, 1) == 1:
            if address not in self.cached_values:
                self.cached_values[address] = self._compute_address(address, self.corner)
            if not (distance := _compute_element_offset(steps, register)):
                return self.cached_values[address]
            return offset_pointer(
                self.builder, self.cached_values[address], self.index_llvm_type(distance), stored
            )
        # The lanes may be contiguous even if the rows have no constant stride.
        lanes = self._compute_steps(address, {self.vector} & address.loops)
        is_contiguous = lanes is not None and lanes.get(self.vector, 1) == 1
        return self._compute_address(
            address, self._compute_induction_values(address.loops, register, not is_contiguous)
        )

    def _get_steps(self, address: Address, register: TileRegister) -> dict[int | None, int] | None:
        if (key := (address, *register.offsets)) not in self._cached_steps:
            self._cached_steps[key] = self._compute_steps(address, register.offsets.keys())
        return self._cached_steps[key]

    def _compute_steps(
        self, address: Address, loops: Set[int | None]
    ) -> dict[int | None, int] | None:
        """Returns the constant stride of `address` within a tile for each of `loops` that it uses,
        or None if one has none.
        """
        steps: dict[int | None, int] = {}
        for loop in sorted(address.loops & loops):
            tile = self.context.plan.tiles.get(loop, 1)
            aligned = loop in (
                self.context.plan.vector,
                self.context.columns,
            ) or not address.fixed.has_division_of(loop)
            step = address.compute_step(loop, tile) if aligned else None
            if step is None:
                return None
            steps[loop] = step
        return steps

    def _make_cache_key(
        self, expression: Expression, register: TileRegister, operands: Sequence[Value]
    ) -> Hashable:
        """Returns a key that is equal for evaluations of `expression` that give the same value."""
        if operands:
            return expression, *map(id, operands)
        if isinstance(expression, Load):
            steps = self._get_steps(expression.address, register)
            if steps is not None:
                masked = self.vector in steps and register.mask is not None
                return expression, _compute_element_offset(steps, register), masked
        return expression, *(
            register.offsets.get(loop) for loop in sorted(collect_dependent_loops(expression))
        )

    def _emit_node(
        self, expression: Expression, operands: list[Value], register: TileRegister
    ) -> Value:
        """Emits the single node `expression` on `operands`, the values of its children."""
        match expression:
            case Argument(argument_index):
                return self.context.arguments[argument_index]
            case IndexValue(index):
                return self._evaluate_index(
                    index, self._compute_induction_values(index.loops, register)
                )
            case Load(address):
                lanes = self.lanes if self.vector in address.loops else 1
                pointer, target = self.compute_pointer(address, register), self.context.target
                return load(self.builder, pointer, address.element, lanes, register.mask, target)
            case CheckedLoad():
                return self._emit_checked_load(expression, operands, register)
            case Apply(Operator(cf.AssertOp() as assertion)):
                (condition,) = operands
                failed = self.builder.xor(condition, make_constant(condition.type, 1))
                self._emit_failure_check(failed, assertion.msg.data, register)
                return None
        assert isinstance(expression, Apply)
        operands = self.broadcast_together(operands)
        if fault := emit_fault_condition(self.builder, expression.operator.prototype, operands):
            self._emit_failure_check(*fault, register)
        return self.apply_operator(expression, operands)

    def _emit_failure_check(self, failed: Value, message: str, register: TileRegister) -> None:
        """Emits a check that fails with `message` if `failed` is true in an active lane of
        `register`.
        """
        if is_vector(failed):
            failed = failed if register.mask is None else self.builder.and_(failed, register.mask)
            failed = call_intrinsic(self.builder, "vector.reduce.or", [failed], I1)
        self.context.fail_if(failed, message)

    def _emit_checked_load(
        self, gather: CheckedLoad, indices: list[Value], register: TileRegister
    ) -> Value:
        """Emits bounds checks on `indices`, and the load or gather from them."""
        for axis, (index, size) in enumerate(zip(indices, gather.sizes)):
            outside = self.builder.icmp_unsigned(
                ">=", *self.broadcast_together([index, self._materialize_number(size)])
            )
            size_text = f", whose size is {size}" if isinstance(size, int) else ""
            self._emit_failure_check(
                outside, f"an index is out of range for dimension {axis}{size_text}", register
            )
        lanes = self.lanes if any(map(is_vector, indices)) else 1
        if self._has_contiguous_lanes(gather, indices):
            extract_lane = self.builder.extract_element
            indices = [
                extract_lane(index, I32(0)) if is_vector(index) else index for index in indices
            ]
        offset = self._sum_products(
            list(zip(indices, map(self._materialize_number, gather.strides)))
        )
        target = self.context.target
        pointer = self._materialize_number(gather.pointer)
        pointer = offset_pointer(
            self.builder, pointer, offset, get_storage_type(gather.element, target)
        )
        return load(self.builder, pointer, gather.element, lanes, register.mask, target)

    def _has_contiguous_lanes(self, gather: CheckedLoad, indices: list[Value]) -> bool:
        match [axis for axis in zip(gather.indices, gather.strides, indices) if is_vector(axis[2])]:
            case [(IndexValue(index), 1, _)] if self.vector is not None:
                return index.get_coefficient(self.vector) == 1 and not index.has_division_of(
                    self.vector
                )
        return False

    def _compute_induction_values(
        self, loops: frozenset[int], register: TileRegister, per_lane: bool = True
    ) -> dict[int, Value]:
        """Returns the induction value of each of `loops` at `register`. With `per_lane`, the vector
        loop's is a vector.
        """
        induction_values = {}
        for loop in sorted(loops):
            induction_value = self.builder.add(
                self.corner[loop], self.index_llvm_type(register.offsets.get(loop, 0))
            )
            if per_lane and loop == self.vector:
                lanes = ir.Constant(
                    ir.VectorType(self.index_llvm_type, self.lanes), list(range(self.lanes))
                )
                induction_value = self.builder.add(self.broadcast(induction_value), lanes)
            induction_values[loop] = induction_value
        return induction_values

    def _compute_address(self, address: Address, induction_values: Mapping[int, Value]) -> Value:
        terms = [(address.fixed, 1), *((index, stride) for stride, index in address.scaled)]
        offset = self._sum_products(
            [
                (self._evaluate_index(i, induction_values), self._materialize_number(n))
                for i, n in terms
            ]
        )
        stored = get_storage_type(address.element, self.context.target)
        return offset_pointer(
            self.builder, self._materialize_number(address.pointer), offset, stored
        )

    def _evaluate_index(self, index: Index, induction_values: Mapping[int, Value]) -> Value:
        terms = [
            (
                induction_values[term]
                if isinstance(term, int)
                else self._evaluate_division(term, induction_values),
                self.index_llvm_type(c),
            )
            for term, c in index.terms
        ]
        return self._sum_products(terms, index.constant)

    def _sum_products(self, products: Sequence[tuple[Value, Value]], start: int = 0) -> Value:
        """Emits `start` plus the product of each pair in `products`, omitting zero terms and unit
        factors.
        """
        # Scalars first, so that only the last additions are on vectors.
        terms = []
        for a, b in sorted(products, key=lambda pair: is_vector(pair[0])):
            if is_vector(a) or get_constant_value(a) != 0:
                terms.append(
                    a
                    if get_constant_value(b) == 1
                    else self.builder.mul(*self.broadcast_together([a, b]))
                )
        if start or not terms:
            terms.insert(0, self.index_llvm_type(start))
        return reduce(lambda *pair: self.builder.add(*self.broadcast_together(pair)), terms)

    def _evaluate_division(
        self, division: Division, induction_values: Mapping[int, Value]
    ) -> Value:
        """Emits the floor division or modulo `division`, as unsigned if the dividend cannot be
        negative.
        """
        builder, index = self.builder, division.dividend
        dividend = self._evaluate_index(index, induction_values)
        divisor = make_constant(dividend.type, division.divisor)
        if index.constant >= 0 and all(isinstance(t, int) and c > 0 for t, c in index.terms):
            return (builder.urem if division.remainder else builder.udiv)(dividend, divisor)
        remainder = builder.urem(builder.add(builder.srem(dividend, divisor), divisor), divisor)
        if division.remainder:
            return remainder
        return builder.sdiv(builder.sub(dividend, remainder), divisor)

    def _materialize_number(self, number: StaticOrArgument) -> Value:
        if isinstance(number, int):
            return self.index_llvm_type(number)
        return self.context.arguments[number.position]


def _match_rounded_high_product(value: Expression) -> tuple[Expression, ...] | None:
    """Returns `(a, b)` if `value` is `(a * b + 2**31) >> 32` with 32-bit inputs and result, and
    None otherwise.
    """
    for name, expected_constant in (
        ("arith.trunci", None),
        ("arith.shrsi", 32),
        ("arith.addi", 1 << 31),
    ):
        if not isinstance(value, Apply) or value.name != name:
            return None
        op, (value, *other) = value.operator.prototype, value.operands
        if (
            [*map(get_literal_value, other)] != [expected_constant]
            if expected_constant
            else op.result_types != (i32,)
        ):
            return None
    if not isinstance(value, Apply) or value.name != "arith.muli":
        return None
    extensions = [
        operand
        for operand in value.operands
        if isinstance(operand, Apply) and operand.name == "arith.extsi"
    ]
    types = [
        (*e.operator.prototype.operand_types, *e.operator.prototype.result_types)
        for e in extensions
    ]
    return (
        tuple(operand.operands[0] for operand in extensions) if types == [(i32, i64)] * 2 else None
    )


def _compute_element_offset(steps: Mapping[int | None, int], register: TileRegister) -> int:
    return sum(steps.get(loop, 0) * offset for loop, offset in register.offsets.items())
