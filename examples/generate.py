"""Chats with a small language model, and prints each token as it comes.

    pip install 'memplan[torch]' transformers
    python examples/generate.py ["A question." ...] [--model NAME] [--weights int4]

With no question it reads them from the terminal. The first run downloads the model (270 MB) from
Hugging Face and compiles it. Later runs map the compiled file.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from hashlib import sha256
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import cached_assets_path
from transformers import AutoTokenizer, TextStreamer
from transformers.utils import cached_file

import memplan

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT, CHUNK = 2048, 128


def compile_model(name: str, weights: str, path: Path, threads: int) -> None:
    import torch
    from cached_models import text_programs
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config = model.config.get_text_config(decoder=True)
    context = min(CONTEXT, getattr(config, "max_position_embeddings", CONTEXT))
    weight_format = None if weights == "f32" else weights
    cache_dtype = torch.float16 if weight_format else torch.float32
    programs = text_programs(model, context, min(CHUNK, context), cache_dtype)
    memplan.compile(programs, weights=weight_format, threads=threads, cache=False).save(path)


def get_compiled_path(name: str, weights: str, threads: int) -> Path:
    """The path changes with the model's files, the export code and the libraries' versions."""
    model_directory = Path(cached_file(name, "config.json")).parent.resolve()
    # A hub snapshot is identified by its directory, which is named after the commit.
    files = sorted(model_directory.iterdir()) if Path(name).is_dir() else []
    sources = [Path(__file__), Path(__file__).with_name("cached_models.py")]
    key = (
        model_directory,
        [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files],
        [source.read_bytes() for source in sources],
        version("transformers"),
    )
    digest = sha256(repr(key).encode()).hexdigest()[:16]
    directory = cached_assets_path("memplan", name, version("memplan"))
    return directory / f"{weights}-{threads}-{digest}.memplan"


class Conversation:
    """A model and its cache. `cached_tokens` lists the tokens whose keys and values are stored."""

    def __init__(self, model: Any) -> None:
        self.model, self.cached_tokens = model, []

    def generate_tokens(self, tokens: Sequence[int]) -> Iterator[int]:
        """Yields the greedy continuation of `tokens` indefinitely, reusing a cached prefix."""
        if (
            len(tokens) <= len(self.cached_tokens)
            or tokens[: len(self.cached_tokens)] != self.cached_tokens
        ):
            self.model.reset()
            self.cached_tokens = []
        while chunk := tokens[len(self.cached_tokens) :][:CHUNK]:
            logits = self.model["prefill"](np.array([chunk]))
            self.cached_tokens += chunk
        while True:
            yield (token := int(logits.argmax()))
            logits = self.model["decode"](np.array([[token]]))
            self.cached_tokens.append(token)


def generate_reply(
    conversation: Conversation, tokenizer: Any, messages: list[dict], max_tokens: int
) -> str:
    """Prints each token of a reply to `messages`, up to `max_tokens`, and returns the reply."""
    if tokenizer.chat_template:
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    else:
        text = "".join(message["content"] for message in messages)
    streamer, reply = TextStreamer(tokenizer, skip_special_tokens=True), []
    tokens = tokenizer.encode(text, add_special_tokens=not tokenizer.chat_template)
    for token in islice(conversation.generate_tokens(tokens), max_tokens):
        if token == tokenizer.eos_token_id:
            break
        reply.append(token)
        streamer.put(np.array([token]))
    streamer.end()
    return tokenizer.decode(reply)


def read_questions() -> Iterator[str]:
    """Yields lines from standard input until end of file."""
    try:
        while True:
            yield input("> ")
    except EOFError:
        print()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("questions", nargs="*")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--weights", choices=("f32", "bf16", "f16", "int8", "int4"), default="int8")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--max-tokens", type=int, default=256)
    options = parser.parse_args()
    path = get_compiled_path(options.model, options.weights, options.threads)
    if not path.exists():
        print(f"compiling {options.model} to {path}", file=sys.stderr)
        compile_model(options.model, options.weights, path, options.threads)
    conversation, messages = Conversation(memplan.load(path)), []
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    for question in filter(None, options.questions or read_questions()):
        messages.append({"role": "user", "content": question})
        reply = generate_reply(conversation, tokenizer, messages, options.max_tokens)
        messages.append({"role": "assistant", "content": reply})


if __name__ == "__main__":
    try:
        main()
    except memplan.MemplanError as error:  # as when the conversation outgrows the context
        sys.exit(f"\n{error}")
