"""Recurrent layers: a loop over time around a cell."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from memplan.frontend.operators.contraction import contract
from memplan.frontend.operators.control import IterationResult, emit_for
from memplan.frontend.operators.elementwise import cast, map_elements
from memplan.frontend.operators.movement import flip, narrow, select
from memplan.frontend.operators.scalars import INT64, Scalar, where, widen_half
from memplan.frontend.operators.tensors import Tensor, compute

Activation = Callable[[Scalar], Scalar]
Cell = Callable[..., Sequence[Tensor]]
"""Maps one time step's input projection and the states to the next states, the output first."""


@dataclass(frozen=True)
class Dense:
    """A fully connected layer. `weights` has one row per output feature."""

    weights: Tensor
    bias: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        outer = range(x.rank - 1)
        y = contract([(x, [*outer, "in"]), (self.weights, ["out", "in"])], [*outer, "out"])
        return map_elements(lambda a, b: a + widen_half(b), y, self.bias) if self.bias else y


def run_recurrence(
    projections: Tensor,
    states: Sequence[Tensor],
    cell: Cell,
    lengths: Tensor | None,
    *,
    backwards: bool,
) -> tuple[Tensor, list[Tensor]]:
    """Runs `cell` over `projections`, which has the layout (time, batch, gate).

    Returns the outputs of all time steps, and the final states. After the end of a sequence, which
    `lengths` specifies, its states are unchanged and its output is zero.
    """
    steps = projections.shape[0]

    def run_step(step_index: Scalar, *old_states: Tensor) -> IterationResult:
        time = -step_index + (steps - 1) if backwards else step_index
        new_states = [
            cast(new, old.dtype)
            for new, old in zip(cell(select(projections, 0, time), *old_states), old_states)
        ]
        if lengths is None:
            return IterationResult(new_states, new_states[:1])
        active = map_elements(lambda length: time < length.astype(INT64), lengths)

        def select_if_active(new: Tensor, old: Tensor | None) -> Tensor:
            return compute(
                new.shape,
                lambda point: where(active[point[0]], new[point], old[point] if old else 0),
            )

        return IterationResult(
            list(map(select_if_active, new_states, old_states)),
            [select_if_active(new_states[0], None)],
        )

    final_states, (outputs,) = emit_for(steps, states, run_step)
    return flip(outputs, 0) if backwards else outputs, final_states


def create_rnn_cell(recurrence: Dense, activation: Activation) -> Cell:
    return lambda projection, h: [
        map_elements(lambda a, b: activation(a + b), projection, recurrence(h))
    ]


def create_gru_cell(
    gates: Dense, candidate: Dense, gate: Activation, activation: Activation, *, resets_after: bool
) -> Cell:
    """Creates a GRU cell. The projection's order is update gate, reset gate, candidate.

    The reset gate multiplies the result of `candidate` if `resets_after`, and otherwise its input.
    """

    def run_cell(projection: Tensor, h: Tensor) -> list[Tensor]:
        width = h.shape[1]
        gate_values = map_elements(
            lambda a, b: gate(a + b), narrow(projection, 1, 0, 2 * width), gates(h)
        )
        update, reset = (narrow(gate_values, 1, start, width) for start in (0, width))
        recurrent_term = map_elements(
            lambda r, v: r * widen_half(v), reset, candidate(h) if resets_after else h
        )
        recurrent_term = recurrent_term if resets_after else candidate(recurrent_term)

        def compute_hidden_state(
            z: Scalar, input_term: Scalar, state_term: Scalar, old: Scalar
        ) -> Scalar:
            return (1 - z) * activation(input_term + state_term) + z * widen_half(old)

        return [
            map_elements(
                compute_hidden_state,
                update,
                narrow(projection, 1, 2 * width, width),
                recurrent_term,
                h,
            )
        ]

    return run_cell


def create_lstm_cell(
    recurrence: Dense,
    peepholes: Tensor | None,
    activations: Sequence[Activation],
    *,
    coupled: bool,
) -> Cell:
    """Creates an LSTM cell. The projection's order is input, output and forget gate, candidate.

    `peepholes` has the same gate order. `activations` are those of the gates, the candidate and the
    output. If `coupled`, the forget gate is one minus the input gate.
    """
    gate_activation, candidate_activation, output_activation = activations

    def run_cell(projection: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        width, preactivations = h.shape[1], map_elements(Scalar.__add__, projection, recurrence(h))

        def compute_gate(gate_index: int, point: Sequence[Scalar], cell_state: Scalar) -> Scalar:
            value = preactivations[point[0], point[1] + gate_index * width]
            if peepholes:
                value += widen_half(peepholes[point[1] + gate_index * width]) * cell_state
            return gate_activation(value)

        def compute_cell_state(point: Sequence[Scalar]) -> Scalar:
            old = widen_half(c[point])
            input_gate = compute_gate(0, point, old)
            forget_gate = 1 - input_gate if coupled else compute_gate(2, point, old)
            return forget_gate * old + input_gate * candidate_activation(
                preactivations[point[0], point[1] + 3 * width]
            )

        cell_state = compute(c.shape, compute_cell_state)
        return [
            compute(
                h.shape,
                lambda point: (
                    compute_gate(1, point, cell_state[point]) * output_activation(cell_state[point])
                ),
            ),
            cell_state,
        ]

    return run_cell
