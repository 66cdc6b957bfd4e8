"""Converters for LSTM and SVDF, whose states are variable tensors."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import tflite

from memplan.errors import MemplanError
from memplan.frontend.operators import activations, fixed_point, movement, recurrent
from memplan.frontend.operators.elementwise import map_elements
from memplan.frontend.operators.fixed_point import Multiplier, saturate_cast
from memplan.frontend.operators.requantisation import requantize_accumulator
from memplan.frontend.operators.scalars import INT32, Scalar, call_math, clamp
from memplan.frontend.operators.sizes import floor_divide, unify_sizes
from memplan.frontend.operators.tensors import Point, Tensor, sum_terms
from memplan.frontend.tflite.converters import (
    Node,
    Operand,
    apply_activation,
    converts,
    expect_types,
)
from memplan.frontend.tflite.ops.layers import emit_dense_sums, infer_accumulator_type
from memplan.passes.shaped_ops import to_static_shape

_INT16 = np.dtype(np.int16)
# A gate is in Q3.12 before its activation function, and in Q0.15 after it.
_GATE_SCALE, _ACTIVATION_SCALE = 2.0**-12, 2.0**-15


def _expect_states(*states: Operand | None) -> None:
    if not all(state and state.variable for state in states):
        raise MemplanError("expected the operator's states to be variable tensors")


@converts("UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(
    _: Node,
    x: Operand,
    *operands: Operand,
    fused_activation_function: int,
    cell_clip: float,
    time_major: bool,
    proj_clip: float,
    asymmetric_quantize_inputs: bool,
) -> Tensor:
    """Emits an LSTM over the time axis of `x`, and updates the hidden state `h` and cell state `c`.

    The weights and biases in `operands` are ordered by gate: input, forget, candidate, output.
    """
    del proj_clip, asymmetric_quantize_inputs  # These apply only to variants that are rejected.
    weights, recurrent_weights, biases, (h, c) = (
        operands[:4],
        operands[4:8],
        operands[11:15],
        operands[17:19],
    )
    if any((*operands[8:11], *operands[15:17], *operands[19:])) or not all(
        (*weights, *recurrent_weights, *biases)
    ):
        raise MemplanError("expected all four gates, and no peepholes, projection or layer norm")
    if fused_activation_function != tflite.ActivationFunctionType.TANH:
        raise MemplanError("expected tanh as the fused activation")
    expect_types(x, "float32", "int8", "int16")
    _expect_states(h, c)
    sequence = x if time_major else movement.move_axis(x, 1, 0)
    shape = [sequence.shape[1], recurrent_weights[0].shape[0]]
    update_states = (
        _build_float_cell(cell_clip) if x.is_float else _build_integer_cell(h, c, cell_clip)
    )

    def project_to_gate(
        source: Operand, rows: Tensor, matrix: Operand, bias: Operand | None
    ) -> Tensor:
        """Returns `rows` times the transposed `matrix`, plus `bias`, in the gate scale if
        quantized.
        """
        sums = emit_dense_sums(
            source, rows, matrix, bias, infer_accumulator_type(source, matrix, None)
        )
        if x.is_float:
            return sums
        multiplier = Multiplier.from_real(float(source.scale) * float(matrix.scale) / _GATE_SCALE)
        return requantize_accumulator(sums, [multiplier], 0, _INT16, (-32768, 32767))

    def emit_time_step(row: Tensor, hidden: Tensor, cell_state: Tensor) -> Sequence[Tensor]:
        def compute_gate(input_matrix: Operand, recurrent_matrix: Operand, bias: Operand) -> Tensor:
            projections = (
                project_to_gate(x, row, input_matrix, bias),
                project_to_gate(h, hidden, recurrent_matrix, None),
            )
            add = (
                Scalar.__add__
                if x.is_float
                else lambda a, b: saturate_cast(a.astype(INT32) + b.astype(INT32), _INT16)
            )
            return map_elements(add, *projections)

        return update_states(*map(compute_gate, weights, recurrent_weights, biases), cell_state)

    initial_states = [movement.reshape(state, shape) for state in (h, c)]
    outputs, final_states = recurrent.run_recurrence(
        sequence, initial_states, emit_time_step, None, backwards=False
    )
    for state, value in zip((h, c), final_states):
        state.variable.assign(movement.reshape(value, state.shape))
    return outputs if time_major else movement.move_axis(outputs, 0, 1)


def _build_float_cell(cell_clip: float) -> Callable[..., Sequence[Tensor]]:
    """Returns a function from the four gates and the cell state to the new hidden and cell states.

    The gates are given before their activations. A positive `cell_clip` bounds the cell state.
    """

    def compute_cell_state(
        input_gate: Scalar, forget_gate: Scalar, candidate: Scalar, previous_cell: Scalar
    ) -> Scalar:
        value = activations.sigmoid(forget_gate) * previous_cell + activations.sigmoid(
            input_gate
        ) * call_math("tanh", candidate)
        return clamp(value, -cell_clip, cell_clip) if cell_clip > 0 else value

    def update_states(
        input_gate: Tensor,
        forget_gate: Tensor,
        candidate: Tensor,
        output_gate: Tensor,
        previous_cell: Tensor,
    ) -> list[Tensor]:
        cell_state = map_elements(
            compute_cell_state, input_gate, forget_gate, candidate, previous_cell
        )
        return [
            map_elements(
                lambda gate, m: activations.sigmoid(gate) * call_math("tanh", m),
                output_gate,
                cell_state,
            ),
            cell_state,
        ]

    return update_states


def _build_integer_cell(
    h: Operand, c: Operand, cell_clip: float
) -> Callable[..., Sequence[Tensor]]:
    """Returns a function from the four gates and the cell state to the new hidden and cell states.

    The function works in fixed point, with the quantization of the hidden state `h` and the cell
    state `c`. A positive `cell_clip` bounds the cell state.
    """
    expect_types(c, "int16")
    table, cell_scale = fixed_point.get_sigmoid_table(), float(c.scale)
    forget_multiplier, input_multiplier, output_multiplier = (
        Multiplier.from_real(_ACTIVATION_SCALE * factor_scale / float(result_scale))
        for factor_scale, result_scale in (
            (cell_scale, cell_scale),
            (_ACTIVATION_SCALE, cell_scale),
            (_ACTIVATION_SCALE, h.scale),
        )
    )
    # `power` is the shift from the cell's scale to Q3.12. The clip saturates at the int16 maximum.
    power, quantized_clip = (
        round(math.log2(cell_scale)) + 12,
        int(min(cell_clip / cell_scale, 32767)),
    )
    bounds = (-quantized_clip, quantized_clip) if cell_clip > 0 else (None, None)

    # The int16 sigmoid and tanh take units of 1 / (3 * 2^12), which is a Q3.12 value times 3.
    def apply_sigmoid(gate: Scalar) -> Scalar:
        return fixed_point.compute_logistic16(table, gate.astype(INT32) * 3)

    def compute_cell_state(
        input_gate: Scalar, forget_gate: Scalar, candidate: Scalar, previous_cell: Scalar
    ) -> Scalar:
        activated_candidate = fixed_point.compute_tanh16(table, candidate.astype(INT32) * 3)
        terms = (
            forget_multiplier(apply_sigmoid(forget_gate) * previous_cell.astype(INT32)),
            input_multiplier(apply_sigmoid(input_gate) * activated_candidate),
        )
        previous_cell, added = (clamp(term, -32768, 32767) for term in terms)
        return saturate_cast(previous_cell + added, _INT16, *bounds)

    def compute_hidden_state(gate: Scalar, cell_state: Scalar) -> Scalar:
        value = cell_state.astype(INT32) * 3
        value = value << power if power >= 0 else (value + (1 << -power - 1)) >> -power
        return saturate_cast(
            output_multiplier(fixed_point.compute_tanh16(table, value) * apply_sigmoid(gate))
            + h.zero_point,
            h.dtype,
        )

    def update_states(
        input_gate: Tensor,
        forget_gate: Tensor,
        candidate: Tensor,
        output_gate: Tensor,
        previous_cell: Tensor,
    ) -> list[Tensor]:
        cell_state = map_elements(
            compute_cell_state, input_gate, forget_gate, candidate, previous_cell
        )
        return [map_elements(compute_hidden_state, output_gate, cell_state), cell_state]

    return update_states


@converts("SVDF")
def _svdf(
    node: Node,
    x: Operand,
    feature_weights: Operand,
    time_weights: Operand,
    bias: Operand | None,
    state: Operand,
    *,
    rank: int,
    fused_activation_function: int,
    asymmetric_quantize_inputs: bool,
) -> Tensor:
    """Emits SVDF: each feature filter's output is appended to a sliding window in `state`.

    The windows are then weighted by `time_weights` and summed. The quantized form ignores the fused
    activation.
    """
    # Only for float inputs with integer weights, which are rejected.
    del asymmetric_quantize_inputs
    expect_types(x, "float32", "int8")
    _expect_states(state)
    (batch, _), (filters, length), result = x.shape, time_weights.shape, node.result
    dtype, units = infer_accumulator_type(x, feature_weights, None), floor_divide(filters, rank)
    newest = emit_dense_sums(x, x, feature_weights, None, dtype)
    if not x.is_float:
        multiplier, limits = (
            Multiplier.from_real(
                float(x.scale) * float(feature_weights.scale) / float(state.scale)
            ),
            np.iinfo(state.dtype),
        )
        newest = requantize_accumulator(
            newest, [multiplier], 0, state.dtype, (limits.min, limits.max)
        )
        newest = map_elements(lambda element: element + state.zero_point, newest)
    unify_sizes(
        state.element_count, batch * filters * length, "the sizes of the state and of its windows"
    )
    batch = floor_divide(state.element_count, filters * length)
    newest = movement.reshape(newest, [batch, filters])
    window = state.variable.shift_in(
        movement.unsqueeze(newest, 2), 2, to_static_shape([batch, filters, length])
    )

    def compute_term(indices: Point, reduction_indices: Point) -> Scalar:
        weight_indices = indices[1] * rank + reduction_indices[0], reduction_indices[1]
        state_element = window[indices[0], *weight_indices]
        return (
            state_element if x.is_float else state.subtract_zero_point(state_element)
        ) * time_weights[weight_indices].astype(dtype)

    sums = sum_terms([batch, units], [rank, length], compute_term)
    sums = map_elements(Scalar.__add__, sums, bias) if bias else sums
    if x.is_float:
        return apply_activation(sums, fused_activation_function)
    multiplier = Multiplier.from_real(
        float(state.scale) * float(time_weights.scale) / float(result.scale)
    )
    return requantize_accumulator(sums, [multiplier], result.zero_point, result.dtype, (-128, 127))
