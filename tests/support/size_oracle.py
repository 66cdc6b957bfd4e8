"""Checks the results of the size analysis against the values of runs in the `debug` executor."""

import operator
from contextlib import suppress
from math import prod
from random import Random
from unittest.mock import patch

import numpy as np
from xdsl.builder import Builder
from xdsl.ir import OpResult
from xdsl.rewriter import InsertPoint

import memplan
from memplan.analysis.scalars import SCALAR_OPS, as_signed, cast_to_type
from memplan.analysis.sizes.algebra import AtomFunction
from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.integers import get_integer_width, is_integer
from memplan.analysis.sizes.materialize import SizeWriter
from memplan.analysis.sizes.shapes import Quantity, get_static_shape, is_ranked
from memplan.analysis.sizes.upper_bounds import compute_upper_bound
from memplan.dialects.verification import verify_dominance
from memplan.passes.checking.verify_memory_plan.proofs import Prover
from memplan.runtime.debug import interpret
from memplan.runtime.debug.interpreter import _Interpreter
from memplan.runtime.debug.storage import View

MAX_EXTENT, MAX_TRACE_LENGTH, MAX_PROVER_ATOMS = 1 << 12, 1000, 6
FUNCTIONS = {
    AtomFunction.MIN: min,
    AtomFunction.MAX: max,
    AtomFunction.FLOOR_DIVIDE: operator.floordiv,
    AtomFunction.LESS: operator.lt,
    AtomFunction.EQUAL: operator.eq,
}
RING_OPS = {"arith.addi": operator.add, "arith.subi": operator.sub, "arith.muli": operator.mul}


class OutOfScopeError(Exception):
    """The run has undefined behavior, or breaks the assumption that extents are far from 2**63."""


def check_defined(value, state):
    """Raises `OutOfScopeError` if `value` in `state` violates the analysis's assumptions."""
    op, result = value.owner, state[value]
    if not isinstance(value, OpResult):
        loop = op.parent_op().name
        is_loop_index = value.index == 0 and loop.endswith((".for", ".forall", ".parallel"))
        if is_loop_index and get_integer_width(value.type) == 64 and abs(int(result)) > MAX_EXTENT:
            raise OutOfScopeError
    elif is_ranked(value):
        if max(get_shape(result), default=0) > MAX_EXTENT:
            raise OutOfScopeError
    elif op.name.startswith("affine.") and not op.regions:
        if any(abs(int(state[operand])) > 1 << 48 for operand in op.operands):
            raise OutOfScopeError
    elif op.name.endswith(("divsi", "remsi")):
        dividend, divisor = (int(as_signed(state[operand])) for operand in op.operands)
        if (dividend, divisor) == (-1 << get_integer_width(value.type) - 1, -1):
            raise OutOfScopeError
    elif op.name == "arith.fptosi" and not abs(state[op.operands[0]]) < 2.0**63:
        raise OutOfScopeError


def get_shape(array):
    return array.sizes if isinstance(array, View) else array.shape


def read_quantity(quantity, state):
    value, selector = quantity
    if isinstance(selector, int):
        return get_shape(state[value])[selector]
    scalar = state[value] if selector is None else state[value][selector]
    return scalar if scalar.dtype.kind == "f" else int(scalar)


def evaluate_size(size, state, cache):
    """Evaluates `size` without overflow, and checks the bounds of each atom that it evaluates."""
    for atom in size.iter_atoms():
        if atom not in cache:
            cache[atom] = number = evaluate_atom(atom, state, cache)
            if isinstance(number, int):
                assert atom.interval.low_or_inf <= number <= atom.interval.high_or_inf, (
                    atom,
                    number,
                )
    if size.atom:
        return cache[size.atom]
    return sum(factor * prod(map(cache.get, monomial)) for monomial, factor in size.terms)


def evaluate_atom(atom, state, cache):
    meaning = atom.meaning
    if isinstance(meaning, str):
        return state[meaning]
    if isinstance(meaning, Quantity):
        number = read_quantity(meaning, state)
        if atom.span:
            first, last = (evaluate_size(end, state, cache) for end in atom.span)
            assert first <= number <= last, (atom, first, number, last)
        return number
    if meaning is AtomFunction.SELECT:
        condition = evaluate_size(atom.operands[0], state, cache)
        return evaluate_size(atom.operands[1 if condition else 2], state, cache)
    operands = [evaluate_size(operand, state, cache) for operand in atom.operands]
    if isinstance(meaning, AtomFunction):
        # `SizeWriter` computes these in 64 bits.
        assert all(-(1 << 63) <= operand < 1 << 63 for operand in operands), (atom, operands)
        return int(FUNCTIONS[meaning](*operands))
    typed = [
        cast_to_type(np.uint64(number % 2**64), value_type) if is_integer(value_type) else number
        for number, value_type in zip(operands, meaning.operand_types)
    ]
    op = meaning.kind.create(
        result_types=[meaning.result_type], properties=dict(meaning.properties)
    )
    with np.errstate(all="ignore"):
        result = SCALAR_OPS[op.name](op, *typed)
    return int(result) if is_integer(meaning.result_type) else result


class SizeOracle:
    """Analyzes the module `text`, and checks each claimed size against recorded runs."""

    def __init__(self, text, seed):
        self.module, self.sizes, self.random = memplan.parse(text), Sizes(), Random(seed)
        self.prover = Prover(self.sizes)
        for function in self.module.ops:
            self.sizes.initialize_function(function)
        values = [value for block in self.module.walk_blocks() for value in block.args]
        values += [value for op in self.module.walk() for value in op.results]
        self.random.shuffle(values)  # the analysis is lazy, and must not depend on the order
        self.claims = {value: self.get_claims(value) for value in values}
        self.originals = dict(self.materialize_sizes(values[: len(values) // 4]))
        verify_dominance(self.module)

    def get_claims(self, value):
        if is_ranked(value):
            axes = range(len(get_static_shape(value)))
            return [(Quantity(value, axis), self.sizes.infer_dim(value, axis)) for axis in axes]
        return [(Quantity(value), self.sizes.infer_value(value))] if is_integer(value.type) else []

    def materialize_sizes(self, values):
        """Yields each new value with the one that it must equal."""
        for value in values:
            if isinstance(value, OpResult) and is_integer(value.type):
                writer = SizeWriter(self.sizes.algebra, Builder(InsertPoint.after(value.op)))
                if (
                    new := writer.write(self.sizes.infer_value(value), value.type)
                ) not in self.claims:
                    yield new, value

    def record_trace(self, arguments):
        """Returns the definitions of a run on `arguments`, up to the first that is out of scope."""
        trace, state, define = [], {}, _Interpreter._bind_values

        def record_definitions(run, frame, references, names, results):
            define(run, frame, references, names, results)
            state.update(definitions := dict(zip(names, results)))
            for name in filter(self.claims.__contains__, names):
                check_defined(name, state)
            trace.append(definitions)
            if len(trace) > MAX_TRACE_LENGTH:
                raise OutOfScopeError

        has_assertions = any(op.name == "cf.assert" for op in self.module.walk())
        with patch.object(_Interpreter, "_bind_values", record_definitions):
            try:
                interpret(self.module, "main", arguments)
            except (OutOfScopeError, memplan.MemplanError) as error:
                is_expected = "assumption" in str(error) or "division by zero" in str(error)
                assert is_expected or isinstance(error, OutOfScopeError), error
                # A leading assertion is a fact even for the values before it.
                return [] if has_assertions else trace
        return trace

    def check_run(self, arguments):
        """Returns the number of claims that it checked."""
        state, history, has_wrapped = {}, [], False
        for definitions in self.record_trace(arguments):
            state |= definitions
            cache = {}
            for value in definitions:
                if value in self.originals:
                    assert state[value] == state[self.originals[value]], self.originals[value].owner
                has_wrapped |= is_wrapped(value, state)
                for quantity, size in self.claims.get(value, ()):
                    actual = read_quantity(quantity, state)
                    try:
                        self.check_claim(size, actual, state, cache)
                        self.check_difference(quantity, size, history, state, has_wrapped)
                    except Exception as error:
                        error.add_note(f"{size} is {actual} at {value}: {value.owner}")
                        raise
                    history.append((quantity, size))
        return len(history)

    def check_claim(self, size, actual, state, cache):
        assert evaluate_size(size, state, cache) == actual
        interval = self.sizes.compute_interval(size)
        assert interval.low_or_inf <= actual <= interval.high_or_inf, interval
        if (upper_bound := compute_upper_bound(size, self.sizes)) is not None:
            with suppress(ZeroDivisionError):  # in an arm that this run does not take
                assert actual <= evaluate_size(upper_bound, state, {}), upper_bound

    def check_difference(self, quantity, size, history, state, has_wrapped):
        """The checkers compare two sizes by the bounds of their difference."""
        block = get_block(quantity.value)
        for other, other_size in self.random.sample(history[-6:], min(1, len(history))):
            if is_visible(other.value, block, quantity.value):
                actual = read_quantity(quantity, state) - read_quantity(other, state)
                interval = self.sizes.compute_interval(size - other_size)
                assert interval.low_or_inf <= actual <= interval.high_or_inf, (other, interval)
                # The prover assumes that 64-bit sums and products do not wrap.
                if (
                    not has_wrapped
                    and len((size - other_size).collect_transitive_atoms()) <= MAX_PROVER_ATOMS
                ):
                    assert not self.prover.prove_less_equal(size - other_size, actual - 1), other


def get_block(value):
    return value.op.parent if isinstance(value, OpResult) else value.block


def is_visible(value, block, user):
    """Whether `value` is defined before `user` in `block`, or in a block around it."""
    outer = get_block(value)
    if not outer.is_ancestor(block):
        return False
    if not isinstance(value, OpResult):
        return True
    anchor = user.op if isinstance(user, OpResult) else block.parent_op()
    anchor = outer.find_ancestor_op_in_block(anchor)
    return anchor is not None and value.op.is_before_in_block(anchor)


def is_wrapped(value, state):
    op = value.owner
    if not isinstance(value, OpResult) or op.name not in RING_OPS or is_ranked(value):
        return False
    exact = RING_OPS[op.name](*(int(state[operand]) for operand in op.operands))
    return get_integer_width(value.type) == 64 and exact != int(state[value])


def check_sizes(program, seed):
    """Returns the number of claims that it checked."""
    oracle = SizeOracle(program.text, seed)
    return sum(map(oracle.check_run, program.calls))
