"""Compares generated ONNX models with ONNX Runtime and `onnx.reference`.

python benchmarks/fuzz_onnx.py --first 0 --count 5000
python benchmarks/fuzz_onnx.py --show SEED
python benchmarks/fuzz_onnx.py --versions --count 10
"""

import argparse
import os
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.onnx_models import collect_outcomes, generate_model
from support.onnx_versions import compare_node, list_versions

SEEDS_PER_BATCH = 100


def compare_versions(seeds):
    """Checks one node of each operator version for all `seeds`. Returns whether any is wrong."""
    counts = Counter()
    for op, opset in list_versions():
        for seed in seeds:
            kind, reason = compare_node(op, opset, seed)
            counts[kind] += 1
            if kind not in ("right", "unanswered"):
                print(op, opset, seed, kind, reason, flush=True)
    print(dict(counts))
    return bool(counts["wrong"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--executor", default="graph")
    parser.add_argument("--show", type=int, metavar="SEED", help="print one model")
    parser.add_argument("--versions", action="store_true", help="nodes of each operator version")
    arguments = parser.parse_args()
    first, end = arguments.first, arguments.first + arguments.count
    if arguments.show is not None:
        return print(onnx.printer.to_text(generate_model(arguments.show)[0]))
    if arguments.versions:
        return compare_versions(range(first, end))
    counts, starts = Counter(), range(first, end, SEEDS_PER_BATCH)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for batch_outcomes in pool.map(
            lambda s: collect_outcomes(s, min(s + SEEDS_PER_BATCH, end), arguments.executor), starts
        ):
            for seed, outcome in batch_outcomes.items():
                counts[kind := outcome.split()[0]] += 1
                if kind not in ("right", "unanswered"):
                    print(seed, outcome, flush=True)
    print(dict(counts))
    return bool(counts["wrong"] or counts["crashed"])


if __name__ == "__main__":
    sys.exit(main())
