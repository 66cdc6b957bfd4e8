"""Runs ONNX's own node tests through `memplan.onnx_backend`.

python benchmarks/onnx_suite.py [--executor debug] [PATTERN]
"""

import argparse
import re
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.onnx_cases import collect_node_cases, is_basic_case, run_case


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--executor", default="graph")
    arguments = parser.parse_args()
    cases = [case for case in collect_node_cases() if re.search(arguments.pattern, case.name)]
    counts = {True: Counter(), False: Counter()}
    with ProcessPoolExecutor() as pool:
        outcomes = pool.map(partial(run_case, executor=arguments.executor), cases, chunksize=4)
        for case, (kind, detail) in zip(cases, outcomes):
            counts[is_basic_case(case)][kind] += 1
            if kind != "right" and (is_basic_case(case) or kind != "refused"):
                print(f"{kind}: {case.name}: {detail}", flush=True)
    print("plain numeric tensors, default domain:", dict(counts[True]))
    print("others:", dict(counts[False]))
    return any(kind in ("wrong", "crashed") for count in counts.values() for kind in count)


if __name__ == "__main__":
    sys.exit(main())
