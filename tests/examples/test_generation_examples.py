"""The generation examples give transformers' logits, on tiny models with random weights."""

import sys
from functools import partial
from importlib import import_module

import numpy as np
import pytest
from support.paths import REPOSITORY_ROOT

import memplan
from memplan import MemplanError

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

WINDOW, CHUNK, CONTEXT, VOCABULARY_SIZE = 6, 8, 64, 100
COMMON_CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "vocab_size": VOCABULARY_SIZE,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention"]}
ALTERNATING = SLIDING | {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
}
CONFIGS = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "gemma2": SLIDING | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0},
    "gemma3_text": ALTERNATING,
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.7, "embedding_multiplier": 3.0},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "gpt2": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.3},
}


@pytest.fixture
def cached_models(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY_ROOT / "examples")
    return import_module("cached_models")


def create_model(model_type, **overrides):
    torch.manual_seed(0)
    options = COMMON_CONFIG | CONFIGS.get(model_type, {}) | overrides
    config = transformers.AutoConfig.for_model(model_type, **options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@torch.no_grad()
def assert_same_logits(model, prefill, decode, tolerance=1e-4):
    tokens, start = torch.randint(VOCABULARY_SIZE, (1, 24)), 0
    expected = model(tokens, use_cache=False).logits[0]
    for step, count in (prefill, CHUNK), (prefill, 7), (decode, 1), (decode, 1), (prefill, 6):
        actual = step(tokens[:, start : start + count])
        start += count
        np.testing.assert_allclose(actual, expected[start - 1], atol=tolerance)


def assert_compiled_logits(model, executable, tolerance=1e-4):
    assert_same_logits(
        model,
        lambda tokens: executable["prefill"](tokens.numpy()),
        lambda tokens: executable["decode"](tokens.numpy()),
        tolerance,
    )


@pytest.mark.parametrize("model_type", ["mistral", "gemma3_text", "granite", "gpt2", "opt"])
def test_exported_programs_match_transformers(cached_models, model_type):
    model = create_model(model_type)
    programs = cached_models.text_programs(model, CONTEXT, CHUNK)
    assert_same_logits(model, programs["prefill"].module(), programs["decode"].module())


@pytest.mark.parametrize("model_type", ["gemma2", "lfm2"])
def test_compiled_programs_match_transformers(cached_models, model_type):
    model = create_model(model_type)
    executable = memplan.compile(cached_models.text_programs(model, CONTEXT, CHUNK))
    assert_compiled_logits(model, executable)


def test_llama_updates_its_cache_in_place_and_skips_masked_positions(cached_models):
    model = create_model("llama", head_dim=64)
    programs = cached_models.text_programs(model, 2048, CHUNK, torch.float16)
    values = programs["decode"].state_dict["cache.layers.0.values"]
    values[:, :, CONTEXT:] = torch.nan
    executable = memplan.compile(programs)
    assert_compiled_logits(model, executable, tolerance=0.05)
    assert executable.state_bytes == 2 * values.nbytes + 8
    assert executable.arena_bytes < values.nbytes


def test_model_whose_cached_logits_differ_is_refused(cached_models):
    model = create_model("mistral", sliding_window=20)

    def change_uncached_logits(module, arguments, options, output):
        if not options["use_cache"]:
            output.logits[:, 20:] *= 1.1

    model.register_forward_hook(change_uncached_logits, with_kwargs=True)
    with pytest.raises(
        MemplanError, match=r"MistralForCausalLM .* after 22 tokens, expected logits"
    ):
        cached_models.text_programs(model, CONTEXT, CHUNK)


def test_unsupported_cache_layer_is_refused(cached_models):
    sizes = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 4}
    with pytest.raises(MemplanError, match=r"FalconH1ForCausalLM .* layer 0 has an unsupported"):
        cached_models.text_programs(create_model("falcon_h1", **sizes), CONTEXT, CHUNK)


@torch.no_grad()
def test_whisper_matches_transformers(cached_models):
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        **{f"{stack}_{name}": sizes[name] for stack in ("encoder", "decoder") for name in sizes},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
        decoder_start_token_id=1,
        vocab_size=VOCABULARY_SIZE,
        d_model=16,
        num_mel_bins=8,
        max_source_positions=10,
        max_target_positions=40,
        init_std=0.3,
    )
    model = transformers.WhisperForConditionalGeneration(config)
    programs = cached_models.export_speech_programs(model)
    encode, decode = programs["encode"].module(), programs["decode"].module()
    for _ in range(2):
        spectrogram, tokens = torch.randn(1, 8, 20), torch.randint(VOCABULARY_SIZE, (1, 5))
        encode(spectrogram)
        actual = torch.stack([decode(token) for token in tokens.split(1, 1)])
        expected = model(spectrogram, decoder_input_ids=tokens).logits[0]
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.usefixtures("cached_models")
def test_generate_prints_the_greedy_tokens(tmp_path, monkeypatch, capsys):
    tokenizers = pytest.importorskip("tokenizers")
    generate, model_directory = import_module("generate"), tmp_path / "model"
    vocabulary = {f"w{index}": index for index in range(VOCABULARY_SIZE)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.save_pretrained(model_directory)
    (model := create_model("mistral")).save_pretrained(model_directory)
    tokens = list(range(10, 10 + 2 * WINDOW))
    question = tokenizer.decode(tokens)
    for _ in range(8):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))

    cached_assets_path = partial(generate.cached_assets_path, assets_dir=tmp_path / "assets")
    monkeypatch.setattr(generate, "cached_assets_path", cached_assets_path)
    options = ["--model", str(model_directory), "--weights", "f32", "--max-tokens", "8"]
    monkeypatch.setattr(sys, "argv", ["generate.py", question, *options])
    for is_first_run in True, False:
        generate.main()
        output = capsys.readouterr()
        assert output.out.strip() == tokenizer.decode(tokens[-8:])
        assert ("compiling" in output.err) == is_first_run
    create_model("mistral", sliding_window=WINDOW + 1).save_pretrained(model_directory)
    assert not generate.get_compiled_path(str(model_directory), "f32", 2).exists()
