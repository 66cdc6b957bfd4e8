"""Exports transformers' decoders with their cache in buffers, which become state.

The model's own `forward` computes everything, including masks, soft caps and scales. This file only
supplies the cache. Each export is compared with the model, and is refused if its logits differ.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, export
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    DummyLayer,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
    LinearAttentionLayer,
)

from memplan import MemplanError

COMPARED_DECODE_STEPS = 3


class UnsupportedModelError(MemplanError):
    """Raised when a model cannot be exported with its cache in buffers."""

    def __init__(self, model: nn.Module, problem: str) -> None:
        super().__init__(f"{type(model).__name__} cannot be exported with a cache: {problem}")


class KeyValueBuffers(nn.Module):
    """An attention layer's state. A sliding window is left to the model's mask."""

    def __init__(self, sample: Any, context: int, dtype: torch.dtype) -> None:
        super().__init__()
        for name in "keys", "values":
            batch_size, head_count, _, head_size = getattr(sample, name).shape
            shape = batch_size, head_count, context, head_size
            self.register_buffer(name, torch.zeros(shape, dtype=dtype))

    def create_layer(self, length: Tensor) -> KeyValueLayer:
        return KeyValueLayer(self.keys, self.values, length)


class KeyValueLayer(CacheLayerMixin):
    """Writes the keys and values of one call in place, after the first `length` positions."""

    is_compileable = True

    def __init__(self, keys: Tensor, values: Tensor, length: Tensor | int) -> None:
        super().__init__()
        self.keys, self.values, self.length, self.is_initialized = keys, values, length, True

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The buffers are already allocated."""

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        positions = self.length + torch.arange(keys.shape[2])
        self.keys.index_copy_(2, positions, keys.to(self.keys.dtype))
        self.values.index_copy_(2, positions, values.to(self.values.dtype))
        return self.keys.to(keys.dtype), self.values.to(values.dtype)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_seq_length(self) -> Any:
        return self.length

    def get_max_length(self) -> int:
        return self.keys.shape[2]


class RecurrentBuffers(nn.Module):
    """A convolution's or a recurrence's state. Zeros are equivalent to an empty history."""

    def __init__(self, sample: LinearAttentionLayer) -> None:
        super().__init__()
        self.state_count = sample.number_of_states
        for index in range(self.state_count):
            for kind, states in (
                ("conv", sample.conv_states),
                ("recurrent", sample.recurrent_states),
            ):
                zeros = None if states[index] is None else torch.zeros(states[index].shape)
                self.register_buffer(f"{kind}{index}", zeros)

    def create_layer(self, length: Tensor) -> LinearAttentionLayer:
        layer = LinearAttentionLayer(self.state_count)
        layer.cumulative_length_linear = length.clone()
        for index in range(self.state_count):
            layer.has_previous_state[index] = True
            if (state := getattr(self, f"conv{index}")) is not None:
                layer.conv_states[index], layer.conv_kernel_size[index] = state, state.shape[-1]
                layer.is_conv_states_initialized[index] = True
            if (state := getattr(self, f"recurrent{index}")) is not None:
                layer.recurrent_states[index] = state
                layer.is_recurrent_states_initialized[index] = True
        return layer


class NoBuffers(nn.Module):
    """For a layer that has no attention, or that reads another layer's keys."""

    def create_layer(self, length: Tensor) -> DummyLayer:
        return DummyLayer()


class CacheBuffers(nn.Module):
    """Buffers for `context` tokens, with the layers and shapes of `sample`, the model's cache."""

    def __init__(self, model: nn.Module, sample: Any, context: int, dtype: torch.dtype) -> None:
        super().__init__()
        if type(sample) is not DynamicCache:
            problem = f"expected a DynamicCache, but it returns {type(sample).__name__}"
            raise UnsupportedModelError(model, problem)
        self.register_buffer("length", torch.zeros((), dtype=torch.int64))
        self.layers = nn.ModuleList()
        for index, layer in enumerate(sample.layers):
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and layer.is_initialized:
                self.layers.append(KeyValueBuffers(layer, context, dtype))
            elif type(layer) is LinearAttentionLayer:
                self.layers.append(RecurrentBuffers(layer))
            elif type(layer) is DummyLayer:
                self.layers.append(NoBuffers())
            else:
                problem = f"layer {index} has an unsupported {type(layer).__name__}"
                raise UnsupportedModelError(model, problem)

    def append_tokens(self, token_count: int) -> Cache:
        """Advances `length`, and returns the cache for the call that processes those tokens."""
        previous_length = self.length.clone()
        self.length += token_count
        return Cache([layer.create_layer(previous_length) for layer in self.layers])


class Text(nn.Module):
    """A text decoder step, which caches its tokens and returns the next token's logits."""

    def __init__(self, model: Any, buffers: CacheBuffers) -> None:
        super().__init__()
        self.model, self.cache = model, buffers

    def forward(self, tokens: Tensor) -> Tensor:
        position_ids = (self.cache.length + torch.arange(tokens.shape[1]))[None]
        cache = self.cache.append_tokens(tokens.shape[1])
        return self.model(
            tokens, position_ids=position_ids, cache=cache, use_cache=True, logits_to_keep=1
        ).logits[0, -1]


class Speech(nn.Module):
    """Stores the cross-attention keys and values of a spectrogram, or decodes tokens."""

    def __init__(self, model: Any, sample: EncoderDecoderCache) -> None:
        super().__init__()
        self.model, config = model, model.config
        self.cache = CacheBuffers(
            model, sample.self_attention_cache, config.max_target_positions, torch.float32
        )
        self.cross_attention = nn.ModuleList(
            KeyValueBuffers(layer, config.max_source_positions, torch.float32)
            for layer in sample.cross_attention_cache.layers
        )

    def forward(self, features_or_tokens: Tensor) -> Tensor:
        if features_or_tokens.is_floating_point():
            token = torch.zeros(1, 1, dtype=torch.int64)
            cache = self.model(features_or_tokens, decoder_input_ids=token, use_cache=True).cache
            for buffers, layer in zip(self.cross_attention, cache.cross_attention_cache.layers):
                buffers.keys.copy_(layer.keys)
                buffers.values.copy_(layer.values)
            return self.cache.length.zero_().clone()
        config = self.model.config
        layers = [layer.create_layer(config.max_source_positions) for layer in self.cross_attention]
        cache = EncoderDecoderCache(
            self.cache.append_tokens(features_or_tokens.shape[1]), Cache(layers)
        )
        # With a filled cross-attention cache, the decoder does not read the encoder's output.
        placeholder = (torch.zeros(1, 1, config.hidden_size),)
        return self.model(
            encoder_outputs=placeholder,
            decoder_input_ids=features_or_tokens,
            cache=cache,
            use_cache=True,
        ).logits[0, -1]


def export_step(step: Text | Speech, sample: Tensor, **options: Any) -> ExportedProgram:
    try:
        return export(step, (sample,), **options)
    except Exception as error:  # torch.export raises many types
        problem = str(error).strip().partition("\n")[0]
        raise UnsupportedModelError(step.model, f"torch.export failed: {problem}") from error


def create_tokens(model: Any, token_count: int) -> Tensor:
    vocabulary_size = model.config.get_text_config(decoder=True).vocab_size
    return torch.randint(vocabulary_size, (1, token_count), generator=torch.Generator())


def compare_logits(
    model: Any,
    run_step: Callable[[Tensor], Tensor],
    chunks: Sequence[Tensor],
    expected_logits: Tensor,
    dtype: torch.dtype,
) -> None:
    """`expected_logits` has a row for each chunk's last token. `dtype` is the cache's type."""
    relative_tolerance = 1e-3 + 16 * max(torch.finfo(dtype).eps, torch.finfo(model.dtype).eps)
    token_count = 0
    for chunk, expected in zip(chunks, expected_logits, strict=True):
        token_count += chunk.shape[1]
        error = (run_step(chunk) - expected).abs().max()
        tolerance = relative_tolerance * expected.abs().max()
        if not error <= tolerance:
            raise UnsupportedModelError(
                model,
                f"after {token_count} tokens, expected logits within {tolerance:.3g} of "
                f"transformers' uncached ones, but they differ by {error:.3g}",
            )


def clear_buffers(module: nn.Module) -> None:
    for buffer in module.buffers():
        buffer.zero_()


@torch.no_grad()
def text_programs(
    model: Any, context: int, chunk: int, dtype: torch.dtype = torch.float32
) -> dict[str, ExportedProgram]:
    """Exports `model` as `prefill` and `decode`, with a cache of `context` tokens in `dtype`.

    `prefill` takes up to `chunk` tokens, and `decode` one. Both return the next token's logits.
    """
    sample_cache = model.eval()(create_tokens(model, 1), use_cache=True).get("cache")
    step = Text(model, CacheBuffers(model, sample_cache, context, dtype))
    dynamic_shapes = [{1: Dim("count", max=chunk)}]
    programs = {
        "prefill": export_step(step, create_tokens(model, 2), dynamic_shapes=dynamic_shapes),
        "decode": export_step(step, create_tokens(model, 1)),
    }

    # The prompt takes several calls, and is longer than every window that the context exceeds.
    windows = [getattr(layer, "sliding_window", 0) for layer in sample_cache.layers]
    longest_window = max((window for window in windows if window < context), default=0)
    token_count = min(context, max(chunk, longest_window) + 2 + COMPARED_DECODE_STEPS)
    prompt_length = max(1, token_count - COMPARED_DECODE_STEPS)
    bounds = [*range(0, prompt_length, chunk), *range(prompt_length, token_count + 1)]
    tokens = create_tokens(model, token_count)
    chunks = [tokens[:, start:end] for start, end in pairwise(bounds)]
    expected = model(tokens, use_cache=False).logits[0, [end - 1 for end in bounds[1:]]]
    prefill, decode = programs["prefill"].module(), programs["decode"].module()
    compare_logits(
        model, lambda ids: (prefill if ids.shape[1] > 1 else decode)(ids), chunks, expected, dtype
    )
    clear_buffers(step.cache)
    return programs


@torch.no_grad()
def export_speech_programs(model: Any) -> dict[str, ExportedProgram]:
    """Exports the speech model `model` as the programs `encode` and `decode`.

    `encode` takes a spectrogram and resets the decoder's cache. `decode` takes one token.
    """
    shape = 1, model.config.num_mel_bins, 2 * model.config.max_source_positions
    spectrogram = torch.randn(shape, generator=torch.Generator())
    tokens = create_tokens(model, COMPARED_DECODE_STEPS)
    expected = model.eval()(spectrogram, decoder_input_ids=tokens, use_cache=True)
    step = Speech(model, expected.cache)
    programs = {
        "encode": export_step(step, spectrogram),
        "decode": export_step(step, create_tokens(model, 1)),
    }
    programs["encode"].module()(spectrogram)
    decode = programs["decode"].module()
    compare_logits(model, decode, tokens.split(1, 1), expected.logits[0], torch.float32)
    clear_buffers(step.cache)
    clear_buffers(step.cross_attention)
    return programs
