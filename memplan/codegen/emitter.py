"""Emits index arithmetic and run-time checks inside one LLVM function."""

import operator
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import reduce
from typing import TYPE_CHECKING

from llvmlite import ir
from xdsl.ir.affine import (
    AffineBinaryOpKind,
    AffineExpr,
)

from memplan.codegen import abi, integers
from memplan.codegen.abi import Failure
from memplan.codegen.builder import TextBuilder
from memplan.codegen.values import (
    I32,
    I64,
    POINTER,
    Builder,
    Index,
    Type,
    Value,
    call_intrinsic,
    check_index_fits,
    get_index_type,
    resize_integer,
)
from memplan.dialects.affine_exprs import fold_affine
from memplan.target import Target

if TYPE_CHECKING:
    from memplan.codegen.interrupts import CycleCounter

type Condition = bool | Value
type Message = str | Index

_PYTHON_OPERATORS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_RELATIONS = {
    **{"==": operator.eq, "!=": operator.ne, "<": operator.lt},
    **{"<=": operator.le, ">": operator.gt, ">=": operator.ge},
}


def _wrap_to_i64(value: int) -> int:
    """Wraps `value` to a signed 64-bit integer. Constants have 64 bits on every target, as in the
    passes.
    """
    return (value + 2**63) % 2**64 - 2**63


class LLVMEmitter:
    """Emits index arithmetic and checks, with constant folding and common subexpression
    elimination.

    An `Index` or a `Condition` is a Python value if it is a constant, and an LLVM value otherwise.
    """

    def __init__(self, function: Value, target: Target, failures: dict[Failure, int]) -> None:
        self.target = target
        self.index_type = get_index_type(target)
        self.context = function.args[0]
        self.location: str | None = None
        self._failures = failures
        self._prologue = ir.IRBuilder(function.append_basic_block("prologue"))
        self.builder: Builder = TextBuilder(function.append_basic_block("entry"))
        self._prologue.position_before(self._prologue.branch(self.builder.block))
        self._scratch: dict[int, Value] = {}
        self.available_values: ChainMap[Hashable, Value] = ChainMap()
        """The values and checks that dominate the insertion point, by expression key."""
        self.cycle_counter: CycleCounter | None = None
        """Set in a function that polls for signals."""

    def materialize_index(self, value: Index) -> Value:
        """Returns `value` as an LLVM value. A Python int becomes a constant of the index type."""
        return (
            self.index_type(check_index_fits(_wrap_to_i64(value), self.index_type))
            if isinstance(value, int)
            else value
        )

    def emit_cached(self, key: Hashable, emit_value: Callable[[], Value]) -> Value:
        """Returns the available value for `key`, or else calls `emit_value` and caches its
        result.
        """
        if key not in self.available_values:
            self.available_values[key] = emit_value()
        return self.available_values[key]

    def emit_word_address(self, words: Value, index: int) -> Value:
        """Returns the address of the 64-bit word at `index` in the array `words`."""
        return self.builder.gep(words, [I32(index)], source_etype=I64)

    def load_context_pointer(self, index: int) -> Value:
        """Returns the pointer in the context word at `index`, such as `abi.WEIGHTS`."""
        return self.emit_cached(
            ("context", index),
            lambda: self.builder.load(self.emit_word_address(self.context, index), typ=POINTER),
        )

    def allocate_scratch(self, word_count: int) -> Value:
        """Returns stack space of `word_count` 64-bit words, which later ops reuse."""
        if word_count not in self._scratch:
            self._scratch[word_count] = self.allocate_stack(I64, word_count)
        return self._scratch[word_count]

    def allocate_stack(self, element: Type, count: int) -> Value:
        """Returns a pointer to a new `alloca` of `count` values of `element`, in the function's
        prologue.
        """
        pointer = self._prologue.alloca(ir.ArrayType(element, count))
        pointer.type = POINTER
        return pointer

    def add(self, left: Index, right: Index) -> Index:
        return self._emit_wrapping_op("add", left, right)

    def sub(self, left: Index, right: Index) -> Index:
        return self._emit_wrapping_op("sub", left, right)

    def mul(self, left: Index, right: Index) -> Index:
        return self._emit_wrapping_op("mul", left, right)

    def emit_dot_product(self, left: Iterable[Index], right: Iterable[Index]) -> Index:
        return reduce(self.add, map(self.mul, left, right), 0)

    def emit_checked_op(self, name: str, left: Index, right: Index, description: str) -> Index:
        """Emits the op `name` (`add`, `sub` or `mul`) with an overflow check, whose message names
        `description`.
        """
        result = self._emit_wrapping_op(name, left, right)
        if isinstance(left, int) and isinstance(right, int):
            fits = check_index_fits(result, self.index_type) == _PYTHON_OPERATORS[name](left, right)
            self.require(fits, f"{description} overflows an index")
        elif not isinstance(result, int) and result is not left and result is not right:
            fits = self.emit_cached(
                (name, "fits", left, right), lambda: self._emit_no_overflow(name, left, right)
            )
            self.require(fits, f"{description} overflows an index")
        return result

    def emit_checked_product(self, factors: Iterable[Index], description: str) -> Index:
        """Emits the product of `factors` with overflow checks. It multiplies from the right, as
        row-major strides do, so that subexpressions are shared.
        """
        backwards = reversed(list(factors))
        return reduce(
            lambda total, factor: self.emit_checked_op("mul", total, factor, description),
            backwards,
            1,
        )

    def compute_row_major_strides(
        self, sizes: Sequence[Index], innermost: Index = 1
    ) -> tuple[Index, ...]:
        strides = [innermost]
        for size in reversed(sizes[1:]):
            strides.append(self.mul(strides[-1], size))
        return tuple(reversed(strides))[: len(sizes)]

    def emit_min_or_max(self, name: str, left: Index, right: Index) -> Index:
        """Emits the signed minimum or maximum of `left` and `right`, as `name` is `min` or
        `max`.
        """
        if isinstance(left, int) and isinstance(right, int):
            return min(left, right) if name == "min" else max(left, right)
        operands = [self.materialize_index(left), self.materialize_index(right)]
        return self.emit_cached(
            (name, left, right), lambda: call_intrinsic(self.builder, f"s{name}", operands)
        )

    def select(self, condition: Condition, true_value: Index, false_value: Index) -> Index:
        if isinstance(condition, bool):
            return true_value if condition else false_value
        return self.builder.select(
            condition, self.materialize_index(true_value), self.materialize_index(false_value)
        )

    def divide(self, left: Index, right: Index, *, up: bool = False) -> Index:
        """Emits `left / right`, rounded down or `up`, with a check that `right` is positive."""
        self.require(self.compare(right, ">", 0), "expected a positive divisor, got ", right)
        if isinstance(left, int) and isinstance(right, int):
            right = right or 1
            return -(-left // right) if up else left // right
        divide = integers.DIVISIONS["ceildivsi" if up else "floordivsi"]
        operands = self.materialize_index(left), self.materialize_index(right)
        return self.emit_cached(
            ("divide", up, left, right), lambda: divide(self.builder, *operands)
        )

    def evaluate_affine(
        self, expression: AffineExpr, operands: Sequence[Index], dim_count: int
    ) -> Index:
        """Emits `expression` on `operands`, which are `dim_count` dimensions and then the
        symbols.
        """

        def check_constant(value: int) -> Index:
            return check_index_fits(value, self.index_type)

        return fold_affine(
            expression, operands, operands[dim_count:], check_constant, self._emit_affine_binary
        )

    def _emit_affine_binary(self, kind: AffineBinaryOpKind, left: Index, right: Index) -> Index:
        match kind:
            case AffineBinaryOpKind.Add | AffineBinaryOpKind.Mul:
                name = kind.name.lower()
                if self.index_type.width < 64:
                    return self.emit_checked_op(name, left, right, "an affine expression")
                return self._emit_wrapping_op(name, left, right)
            case AffineBinaryOpKind.Mod:
                return self.sub(left, self.mul(self.divide(left, right), right))
        return self.divide(left, right, up=kind == AffineBinaryOpKind.CeilDiv)

    def compare(self, left: Index, relation: str, right: Index) -> Condition:
        """Emits the signed comparison `left relation right`, where `relation` is such as `<=`."""
        if left is right:
            return "=" in relation and relation != "!="
        if isinstance(left, int) and isinstance(right, int):
            return _RELATIONS[relation](left, right)
        operands = self.materialize_index(left), self.materialize_index(right)
        return self.emit_cached(
            (relation, left, right), lambda: self.builder.icmp_signed(relation, *operands)
        )

    def is_in_range(self, value: Index, end: Index) -> Condition:
        """Returns a condition for `0 <= value < end`. `end` must not be negative."""
        if isinstance(value, int):
            return value >= 0 and self.compare(value, "<", end)
        return self.emit_cached(
            ("within", value, end),
            lambda: self.builder.icmp_unsigned("<", value, self.materialize_index(end)),
        )

    def emit_all(self, conditions: Iterable[Condition]) -> Condition:
        return self._combine_conditions("and_", conditions, absorbing=False)

    def emit_any(self, conditions: Iterable[Condition]) -> Condition:
        return self._combine_conditions("or_", conditions, absorbing=True)

    def is_empty(self, sizes: Iterable[Index]) -> Condition:
        return self.emit_any(self.compare(size, "==", 0) for size in sizes)

    def require(self, condition: Condition, *message: Message) -> None:
        """Emits a check that returns a failure status with `message` unless `condition` holds.

        A constant-false `condition` fails at run time, not at compile time.
        """
        if condition is True or ("holds", condition) in self.available_values:
            return
        runtime_values = [fragment for fragment in message if not isinstance(fragment, str | int)]
        fragments = tuple(
            str(fragment) if isinstance(fragment, str | int) else None for fragment in message
        )

        def emit_failure_status() -> Value:
            for word_index, value in enumerate(runtime_values, abi.FAILURE_VALUES):
                wide = resize_integer(self.builder, value, I64, signed=True)
                self.builder.store(wide, self.emit_word_address(self.context, word_index))
            return self.register_failure(Failure(fragments, self.location))

        self.emit_return_unless(
            ir.IntType(1)(0) if condition is False else condition, emit_failure_status
        )
        self.available_values["holds", condition] = True

    def register_failure(self, failure: Failure) -> Value:
        """Adds `failure` to the program's table, and returns its status code as a constant."""
        return I32(self._failures.setdefault(failure, len(self._failures) + 1))

    def emit_return_unless(self, condition: Value, emit_status: Callable[[], Value]) -> None:
        """Emits a branch that returns `emit_status()` from the function if `condition` is false."""
        failed, passed = (self.builder.append_basic_block(name) for name in ("failed", "passed"))
        self.builder.cbranch(condition, passed, failed)
        self.builder.position_at_end(failed)
        self.builder.ret(emit_status())
        self.builder.position_at_end(passed)

    def _emit_wrapping_op(self, name: str, left: Index, right: Index) -> Index:
        """Emits the op `name` (`add`, `sub` or `mul`) with wraparound, folding constants and
        identities.
        """
        if isinstance(left, int) and isinstance(right, int):
            return _wrap_to_i64(_PYTHON_OPERATORS[name](left, right))
        if isinstance(left, int) and name != "sub":
            left, right = right, left
        if isinstance(right, int) and right == (1 if name == "mul" else 0):
            return left
        if isinstance(right, int) and right == 0:
            return 0
        operands = self.materialize_index(left), self.materialize_index(right)
        return self.emit_cached((name, left, right), lambda: getattr(self.builder, name)(*operands))

    def _emit_no_overflow(self, name: str, left: Index, right: Index) -> Value:
        result_and_overflow = getattr(self.builder, f"s{name}_with_overflow")(
            self.materialize_index(left), self.materialize_index(right)
        )
        return self.builder.not_(self.builder.extract_value(result_and_overflow, 1))

    def _combine_conditions(
        self, name: str, conditions: Iterable[Condition], *, absorbing: bool
    ) -> Condition:
        """Reduces `conditions` with the builder method `name`, whose absorbing element is
        `absorbing`.
        """
        distinct = list(dict.fromkeys(conditions))
        if any(condition is absorbing for condition in distinct):
            return absorbing
        dynamic_conditions = tuple(
            condition for condition in distinct if not isinstance(condition, bool)
        )
        if not dynamic_conditions:
            return not absorbing
        return self.emit_cached(
            (name, dynamic_conditions),
            lambda: reduce(getattr(self.builder, name), dynamic_conditions),
        )
