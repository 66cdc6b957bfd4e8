"""If, Loop and Scan. A subgraph attribute is passed as a function from inputs to outputs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from memplan.errors import MemplanError
from memplan.frontend.onnx.converters import NotConstantError, converts, require_constant
from memplan.frontend.operators import control, movement
from memplan.frontend.operators.control import IterationResult
from memplan.frontend.operators.scalars import Scalar, maximum
from memplan.frontend.operators.sizes import normalize_axis, to_extent, unify_sizes
from memplan.frontend.operators.tensors import Tensor, create_full

Graph = Callable[..., list[Any]]

_MAX_UNROLLED_ITERATIONS = 1024


class _DynamicConditionError(Exception):
    """The condition of a loop body is not constant true, so the loop needs an `scf.while`."""


@converts("If")
def _if(condition: Tensor, *, then_branch: Graph, else_branch: Graph) -> tuple[Any, ...]:
    predicate = condition.item()
    if predicate.constant_value is not None:
        return tuple(then_branch() if predicate.constant_value else else_branch())
    branches = (
        lambda branch=branch: _require_tensors(branch(), condition)
        for branch in (then_branch, else_branch)
    )
    try:
        return tuple(control.emit_if(predicate, *branches))
    except control.MismatchError as error:
        problem = f"{error.message}; or else the condition to be constant"
        raise NotConstantError(problem, error.place, condition) from None


def _require_tensors(values: Sequence[Any], control_input: Tensor | None) -> Sequence[Tensor]:
    """Returns `values` if all are tensors. Otherwise `control_input` has to be constant."""
    if not all(isinstance(value, Tensor) for value in values):
        problem = "expected a constant control input, as the body yields a sequence or an optional"
        raise NotConstantError(problem, tensor=control_input)
    return values


@converts("Loop")
def _loop(
    count: Tensor | None = None, condition: Tensor | None = None, *carried: Any, body: Graph
) -> tuple[Any, ...]:
    """If the input `condition` is absent, the condition that `body` returns is ignored."""
    if not all(isinstance(value, Tensor) for value in carried):
        return _unroll_loop(count, condition, carried, body)

    def run_iteration(induction_variable: Scalar, *values: Tensor) -> IterationResult:
        should_continue, *results = _require_tensors(
            body(create_full([], induction_variable), _create_true(), *values), count
        )
        return IterationResult(
            results[: len(carried)], results[len(carried) :], should_continue.item()
        )

    def run_counted_iteration(induction_variable: Scalar, *values: Tensor) -> IterationResult:
        result = run_iteration(induction_variable, *values)
        if condition and not (result.should_continue and result.should_continue.constant_value):
            raise _DynamicConditionError
        return result

    if not (count or condition):
        raise MemplanError("expected a count or a condition, without which it never ends")
    limit, initial_condition = (
        count and maximum(count.item(), 0),
        (condition or _create_true()).item(),
    )
    if limit and initial_condition.constant_value and (limit.constant_value or 0) < 1 << 31:
        with suppress(_DynamicConditionError):
            final_values, stacks = control.emit_for(
                to_extent(limit), carried, run_counted_iteration
            )
            return *final_values, *stacks
    final_values, stacks = control.emit_while(initial_condition, limit, carried, run_iteration)
    return *final_values, *stacks


def _create_true() -> Tensor:
    return create_full([], Scalar.from_value(True))


def _unroll_loop(
    count: Tensor | None, condition: Tensor | None, carried: Sequence[Any], body: Graph
) -> tuple[Any, ...]:
    """Unrolls a loop that carries a sequence, because sequences exist only at import time."""
    description = "the count and the conditions of a loop that carries a sequence"
    limit, rows = (
        require_constant(count, description) if count else _MAX_UNROLLED_ITERATIONS + 1,
        list[Any](),
    )
    while len(rows) < limit and (condition is None or require_constant(condition, description)):
        if len(rows) == _MAX_UNROLLED_ITERATIONS:
            raise MemplanError(
                f"a loop that carries a sequence may run {_MAX_UNROLLED_ITERATIONS} times at most"
            )
        should_continue, *results = body(
            create_full([], Scalar.from_value(len(rows))), _create_true(), *carried
        )
        condition, carried = condition and should_continue, results[: len(carried)]
        rows.append(_require_tensors(results[len(carried) :], None))
    return *carried, *(movement.stack(output_rows, 0) for output_rows in zip(*rows))


@converts("Scan")
def _scan(
    *inputs: Any,
    body: Graph,
    num_scan_inputs: int,
    version: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    if version < 9:
        return _scan_batches(
            *inputs, body=body, scan_input_count=num_scan_inputs, directions=directions
        )
    states, sequences = inputs[:-num_scan_inputs], _require_tensors(inputs, None)[-num_scan_inputs:]
    axes = [
        normalize_axis(x.rank, n)
        for x, n in zip(sequences, scan_input_axes or [0] * len(sequences), strict=True)
    ]
    length = sequences[0].shape[axes[0]]
    for sequence, axis in zip(sequences, axes):
        length = unify_sizes(length, sequence.shape[axis], "the lengths of what is scanned")

    def run_iteration(induction_variable: Scalar, *values: Tensor) -> IterationResult:
        indices = (
            -induction_variable + (length - 1) if is_reversed else induction_variable
            for is_reversed in scan_input_directions or [0] * len(axes)
        )
        slices = (
            movement.select(*arguments) for arguments in zip(sequences, axes, indices, strict=True)
        )
        results = _require_tensors(body(*values, *slices), None)
        return IterationResult(results[: len(states)], results[len(states) :])

    final_states, stacks = control.emit_for(length, states, run_iteration)
    zeros = [0] * len(stacks)
    for output_index, (axis, is_reversed) in enumerate(
        zip(scan_output_axes or zeros, scan_output_directions or zeros, strict=True)
    ):
        rows = movement.flip(stacks[output_index], 0) if is_reversed else stacks[output_index]
        stacks[output_index] = movement.move_axis(rows, 0, normalize_axis(rows.rank, axis))
    return *final_states, *stacks


def _scan_batches(
    lengths: Tensor | None,
    *inputs: Tensor,
    body: Graph,
    scan_input_count: int,
    directions: Sequence[int],
) -> tuple[Tensor, ...]:
    """Converts Scan version 8, in which every input and output has a leading batch axis."""
    if lengths:
        raise MemplanError("sequence_lens is not supported: convert the model to opset 9")
    batch = inputs[0].shape[0]
    for tensor in inputs:
        batch = unify_sizes(batch, tensor.shape[0], "the counts of samples")

    def scan_sample(batch_index: Scalar) -> IterationResult:
        sample_inputs = (movement.select(tensor, 0, batch_index) for tensor in inputs)
        return IterationResult(
            (),
            _scan(
                *sample_inputs,
                body=body,
                num_scan_inputs=scan_input_count,
                version=9,
                scan_input_directions=directions,
            ),
        )

    return tuple(control.emit_for(batch, (), scan_sample)[1])
