"""Embeds sentences with all-MiniLM-L6-v2, and finds the closest other sentence for each.

    pip install 'memplan[onnx]' huggingface_hub tokenizers
    python examples/embed_sentences.py ["A sentence." "Another one." ...]

The first run downloads the model (90 MB) from Hugging Face.
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import memplan

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256
SENTENCES = [
    "The compiler reuses a buffer once nothing reads it.",
    "A cat is asleep on the windowsill.",
    "Memory that is no longer needed is given to the next tensor.",
    "The kitten naps in the sun by the window.",
]


def main(sentences: list[str]) -> None:
    if len(sentences) < 2:
        sys.exit("give at least two sentences to compare")
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(MAX_TOKENS)
    # With upper bounds, one arena that is planned at compile time serves every sentence length.
    model = memplan.compile(
        hf_hub_download(REPOSITORY, "onnx/model.onnx"),
        max_shapes=dict.fromkeys(range(3), (1, MAX_TOKENS)),
    )
    print(f"arena: {model.arena_bytes:,} bytes for up to {MAX_TOKENS} tokens\n")

    def compute_embedding(sentence: str) -> np.ndarray:
        tokens = tokenizer.encode(sentence)
        rows = tokens.ids, tokens.attention_mask, tokens.type_ids
        mean = model(*(np.array([row], np.int64) for row in rows))[0].mean(axis=0)
        return mean / np.linalg.norm(mean)

    embeddings = np.array([compute_embedding(sentence) for sentence in sentences])
    similarities = embeddings @ embeddings.T
    np.fill_diagonal(similarities, -np.inf)
    for sentence, row in zip(sentences, similarities):
        print(f"{sentence}\n  {row.max():.2f}  {sentences[row.argmax()]}")


if __name__ == "__main__":
    main(sys.argv[1:] or SENTENCES)
