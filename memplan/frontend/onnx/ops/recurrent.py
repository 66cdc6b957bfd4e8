"""RNN, GRU and LSTM."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from memplan.frontend.onnx.converters import converts, lookup_choice
from memplan.frontend.operators import activations as functions
from memplan.frontend.operators import movement, recurrent
from memplan.frontend.operators.recurrent import Activation, Cell, Dense
from memplan.frontend.operators.scalars import Scalar, call_math, clamp
from memplan.frontend.operators.sizes import unify_shapes
from memplan.frontend.operators.tensors import Tensor, create_full

_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}

_ACTIVATIONS: dict[str, tuple[Callable[..., Scalar], tuple[float, ...]]] = {
    "relu": (functions.relu, ()),
    "tanh": (partial(call_math, "tanh"), ()),
    "sigmoid": (functions.sigmoid, ()),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "leakyrelu": (functions.leaky_relu, (0.01,)),
    "thresholdedrelu": (functions.thresholded_relu, (1.0,)),
    "scaledtanh": (lambda x, alpha, beta: call_math("tanh", x * beta) * alpha, (1.0, 1.0)),
    "hardsigmoid": (functions.hard_sigmoid, (0.2, 0.5)),
    "elu": (functions.elu, (1.0,)),
    "softsign": (functions.softsign, ()),
    "softplus": (functions.softplus, ()),
}
"""For each activation, its function and the defaults of the alpha and beta that it takes."""

CellFactory = Callable[[int, Dense, Sequence[Activation]], Cell]
"""Creates a cell from the index of a direction, its recurrent weights and its activations."""


def _convert_recurrent_layer(
    x: Tensor,
    parameters: tuple[Tensor, Tensor, Tensor | None],
    lengths: Tensor | None,
    initial_states: Sequence[Tensor | None],
    gate_count: int,
    default_activations: Sequence[str],
    create_cell: CellFactory,
    *,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    clip: float | None = None,
    activations: Sequence[str] | None = None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> tuple[Tensor, ...]:
    """Converts an RNN, GRU or LSTM node. `parameters` are its inputs W, R and B."""

    def swap_layout(tensor: Tensor) -> Tensor:
        return (
            movement.move_axis(tensor, 1, 0)
            if lookup_choice({0: 0, 1: 1}, layout, "layout")
            else tensor
        )

    directions, (weights, recurrences, biases) = (
        lookup_choice(_DIRECTIONS, direction, "direction"),
        parameters,
    )
    x, direction_count, width = swap_layout(x), len(directions), recurrences.shape[2]
    _, batch, features = x.shape
    state_shape = [direction_count, batch, width]
    start_states = [
        swap_layout(state) if state else create_full(state_shape, Scalar.from_value(0, x.dtype))
        for state in initial_states
    ]
    for tensor, shape in (
        (weights, [direction_count, gate_count * width, features]),
        (recurrences, [direction_count, gate_count * width, hidden_size or width]),
        (biases, [direction_count, 2 * gate_count * width]),
        (lengths, [batch]),
        *((state, state_shape) for state in start_states),
    ):
        unify_shapes(tensor.shape if tensor else shape, shape, "the shapes of its inputs")
    all_activations = list(
        _parse_activations(
            activations or [*default_activations] * direction_count,
            activation_alpha,
            activation_beta,
        )
    )
    results: list[list[Tensor]] = []
    for direction_index, backwards in enumerate(directions):
        cell_activations = [
            all_activations[direction_index * len(default_activations) + k]
            for k in range(len(default_activations))
        ]
        # The third activation applies to an LSTM's cell state, not to a gate, so it is not clipped.
        cell_activations[:2] = (
            [partial(_apply_clipped, activation, clip) for activation in cell_activations[:2]]
            if clip
            else cell_activations[:2]
        )
        w, r, b, *states = (
            t and movement.select(t, 0, direction_index) for t in (*parameters, *start_states)
        )
        halves = movement.split(b, 0, [gate_count * width] * 2) if b else (None, None)
        assert w and r
        cell = create_cell(direction_index, Dense(r, halves[1]), cell_activations)
        projections = Dense(w, halves[0])(x)
        y, final_states = recurrent.run_recurrence(
            projections, list(filter(None, states)), cell, lengths, backwards=backwards
        )
        results.append([y, *final_states])
    outputs, *finals = zip(*results)
    y = movement.stack(outputs, 1)
    return movement.move_axis(y, 2, 0) if layout else y, *(
        swap_layout(movement.stack(f, 0)) for f in finals
    )


def _parse_activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> Iterator[Activation]:
    """Yields the activations in `names`. Those with an alpha or a beta consume them in order."""
    iterators = iter(alphas), iter(betas)
    for name in names:
        function, defaults = lookup_choice(_ACTIVATIONS, name.lower(), "an activation")
        arguments = [next(iterator, default) for iterator, default in zip(iterators, defaults)]
        yield lambda x, function=function, arguments=arguments: function(x, *arguments)


def _apply_clipped(activation: Activation, limit: float, x: Scalar) -> Scalar:
    return activation(clamp(x, -limit, limit))


@converts("RNN", forwards_to=[_convert_recurrent_layer])
def _rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    **common: Any,
) -> tuple[Tensor, ...]:
    def create_cell(_: int, recurrence: Dense, activations: Sequence[Activation]) -> Cell:
        return recurrent.create_rnn_cell(recurrence, activations[0])

    return _convert_recurrent_layer(x, (w, r, b), lengths, [h], 1, ["tanh"], create_cell, **common)


@converts("GRU", forwards_to=[_convert_recurrent_layer])
def _gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    *,
    linear_before_reset: int,
    **common: Any,
) -> tuple[Tensor, ...]:
    def create_cell(_: int, recurrence: Dense, activations: Sequence[Activation]) -> Cell:
        sizes = [2 * r.shape[2], r.shape[2]]
        biases = movement.split(recurrence.bias, 0, sizes) if recurrence.bias else (None, None)
        gates, candidate = map(Dense, movement.split(recurrence.weights, 0, sizes), biases)
        after = bool(linear_before_reset)
        return recurrent.create_gru_cell(
            gates, candidate, activations[0], activations[1], resets_after=after
        )

    return _convert_recurrent_layer(
        x, (w, r, b), lengths, [h], 3, ["sigmoid", "tanh"], create_cell, **common
    )


@converts("LSTM", forwards_to=[_convert_recurrent_layer])
def _lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int,
    **common: Any,
) -> tuple[Tensor, ...]:
    if peepholes:
        unify_shapes(peepholes.shape, [r.shape[0], 3 * r.shape[2]], "the shapes of its inputs")

    def create_cell(
        direction_index: int, recurrence: Dense, activations: Sequence[Activation]
    ) -> Cell:
        direction_peepholes = peepholes and movement.select(peepholes, 0, direction_index)
        return recurrent.create_lstm_cell(
            recurrence, direction_peepholes, activations, coupled=bool(input_forget)
        )

    return _convert_recurrent_layer(
        x, (w, r, b), lengths, [h, c], 4, ["sigmoid", "tanh", "tanh"], create_cell, **common
    )
