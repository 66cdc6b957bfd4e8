"""Compares greedy tokens with transformers', and generation speed and memory with llama.cpp's.

    python benchmarks/generation.py tokens [NAME...]   smollm2, distilgpt2, whisper; in f32
    python benchmarks/generation.py speed DIR [PEER...]

DIR contains tokens.npy, with at least 641 SmolLM2 tokens. PEER is a command that is run with
`DIR Q8_0 THREADS`, and prints llama.cpp's metrics in the JSON format of `measure_generation`.
This script needs memplan[torch] and transformers, and downloads the models.
"""

import json
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

import numpy as np
from process import read_peak_resident_bytes

sys.path.append(str(Path(__file__).parents[1] / "examples"))

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT_LENGTH, CHUNK_LENGTH, PROMPT_LENGTH, DECODE_STEPS, COMPARED_TOKENS = 2048, 128, 512, 128, 48
PEER_FORMATS = {"int8": "Q8_0", "int4": "Q4_0"}


def generate_text_tokens(name):
    """Returns the greedy tokens of the text model `name` from memplan and from transformers."""
    import torch
    from cached_models import text_programs
    from generate import Conversation
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import memplan

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = AutoTokenizer.from_pretrained(name).encode("A compiler plans memory, so that")
    limits = {"max_new_tokens": COMPARED_TOKENS, "do_sample": False}
    expected = model.generate(torch.tensor([prompt]), **limits)[0, len(prompt) :].tolist()
    conversation = Conversation(
        memplan.compile(text_programs(model, 256, CHUNK_LENGTH), cache=False)
    )
    return list(islice(conversation.generate_tokens(prompt), len(expected))), expected


def generate_speech_tokens(name):
    """Returns the greedy tokens of the Whisper model `name` from memplan and from transformers.

    The input is a chirp with seeded noise, so that no recording is needed.
    """
    import torch
    from cached_models import export_speech_programs
    from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

    import memplan

    model = WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    times = np.arange(80_000) / 16_000
    sound = np.sin(900 * times**2) + np.random.default_rng(0).normal(0, 0.3, len(times))
    features = WhisperFeatureExtractor()(sound, sampling_rate=16_000, return_tensors="pt")
    features, expected = features.input_features, [model.config.decoder_start_token_id]
    with torch.no_grad():
        encoder_outputs = model.model.encoder(features)
        for _ in range(COMPARED_TOKENS):
            logits = model(
                encoder_outputs=encoder_outputs, decoder_input_ids=torch.tensor([expected])
            ).logits
            expected.append(int(logits[0, -1].argmax()))
    executable, actual = memplan.compile(export_speech_programs(model), cache=False), expected[:1]
    executable["encode"](features.numpy())
    for _ in range(COMPARED_TOKENS):
        actual.append(int(executable["decode"](np.array([actual[-1:]])).argmax()))
    return actual[1:], expected[1:]


def compare_tokens(*names):
    """Asserts that memplan and transformers generate the same tokens for the models in `names`."""
    models = {
        "smollm2": (generate_text_tokens, SMOLLM2),
        "distilgpt2": (generate_text_tokens, "distilbert/distilgpt2"),
        "whisper": (generate_speech_tokens, "openai/whisper-tiny"),
    }
    for generate_tokens, name in map(models.get, names or models):
        actual, expected = generate_tokens(name)
        assert actual == expected, (name, actual, expected)
        print(f"{name}: {len(actual)} tokens are equal, {len(set(actual))} distinct", flush=True)


def build_model(directory, weights):
    """Compiles SmolLM2 with the `weights` format into `directory`, and prints metrics as JSON."""
    import torch
    from cached_models import text_programs
    from transformers import AutoModelForCausalLM

    import memplan

    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    programs, start = (
        text_programs(model, CONTEXT_LENGTH, CHUNK_LENGTH, torch.float16),
        time.perf_counter(),
    )
    executable = memplan.compile(programs, weights=weights, threads=2, cache=False)
    print(json.dumps({"compile_s": time.perf_counter() - start, "arena": executable.arena_bytes}))
    executable.save(Path(directory, f"{weights}.memplan"))


def measure_generation(directory, weights, threads):
    """Prints the speed, perplexity and memory growth of the model in `directory` as JSON."""
    from memplan import load

    token_ids = np.load(Path(directory, "tokens.npy")).astype(np.int64)[None]
    initial_peak = read_peak_resident_bytes()
    model = load(Path(directory, f"{weights}.memplan"), threads=int(threads))
    prefill, decode, start = model["prefill"], model["decode"], time.perf_counter()
    for position in range(0, PROMPT_LENGTH, CHUNK_LENGTH):
        logits = prefill(token_ids[:, position : position + CHUNK_LENGTH])
    prefill_rate, losses, seconds = PROMPT_LENGTH / (time.perf_counter() - start), [], []
    for position in range(PROMPT_LENGTH, PROMPT_LENGTH + DECODE_STEPS):
        losses.append(
            np.logaddexp.reduce(logits.astype(np.float64)) - logits[token_ids[0, position]]
        )
        start = time.perf_counter()
        logits = decode(token_ids[:, position : position + 1])
        seconds.append(time.perf_counter() - start)
    metrics = {
        "prefill_per_s": prefill_rate,
        "decode_per_s": 1 / np.median(seconds),
        "perplexity": np.exp(np.mean(losses)),
        "resident_growth_bytes": read_peak_resident_bytes() - initial_peak,
    }
    print(json.dumps(metrics))


def collect_metrics(*command):
    """Runs `command`, and returns the JSON object on the last line of its output."""
    output = subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout
    return json.loads(output.splitlines()[-1])


def compare_speed(directory, *peer_command):
    """Prints each metric's median over three new processes, alternating with `peer_command`."""
    for weights, peer_format in PEER_FORMATS.items():
        print(
            weights,
            collect_metrics(sys.executable, __file__, "build", directory, weights),
            flush=True,
        )
        for threads in 1, 2:
            memplan_command = sys.executable, __file__, "measure", directory, weights, threads
            commands = (
                [memplan_command, (*peer_command, directory, peer_format, threads)]
                if peer_command
                else [memplan_command]
            )
            runs = [[collect_metrics(*command) for command in commands] for _ in range(3)]
            for key in runs[0][0]:
                value, *peer_values = np.median(
                    [[metrics[key] for metrics in run] for run in runs], axis=0
                )
                ratio = f", {value / peer_values[0]:.2f} of {peer_format}'s" if peer_values else ""
                print(f"  threads {threads}, {key}: {value:,.1f}{ratio}", flush=True)


if __name__ == "__main__":
    subcommands = {
        "tokens": compare_tokens,
        "speed": compare_speed,
        "build": build_model,
        "measure": measure_generation,
    }
    if len(sys.argv) < 2 or sys.argv[1] not in subcommands:
        sys.exit(__doc__)
    subcommands[sys.argv[1]](*sys.argv[2:])
