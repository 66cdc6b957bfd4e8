"""Compile generated PyTorch programs, and compare their results with PyTorch's.

python benchmarks/fuzz_torch.py --sweeps 1              every form on every dtype
python benchmarks/fuzz_torch.py --chains 2000           random sequences of forms
python benchmarks/fuzz_torch.py --case clamp uint8 0    a case, as a failure names it
"""

import argparse
import os
import sys
from collections import Counter
from pathlib import Path

from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.torch_forms import DTYPES, FORMS
from support.torch_programs import Case, Comparison, generate_chain, list_single_form_cases

DTYPES_BY_NAME = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--sweeps", type=int, default=0)
    parser.add_argument("--chains", type=int, default=0)
    parser.add_argument("--case", nargs=3, action="append", default=[], metavar="WORD")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--form", nargs="+", choices=FORMS, default=FORMS, metavar="FORM")
    parser.add_argument("--dtype", nargs="+", choices=DTYPES_BY_NAME, default=DTYPES_BY_NAME)
    parser.add_argument("--executor", default="graph")
    parser.add_argument("--dynamic", action="store_true", help="export with dynamic sizes")
    parser.add_argument("--batch", type=int, default=Comparison.batch, help="cases in a program")
    options = parser.parse_args()
    cases = [
        Case(tuple(forms.split("+")), DTYPES_BY_NAME[dtype_name], int(seed))
        for forms, dtype_name, seed in options.case
    ]
    for seed in range(options.first, options.first + options.sweeps):
        cases += list_single_form_cases(
            seed, options.form, [DTYPES_BY_NAME[name] for name in options.dtype]
        )
    cases += map(generate_chain, range(options.first, options.first + options.chains))
    counts = Counter()
    comparison = Comparison(options.executor, options.dynamic, options.batch)
    for case, verdict, detail in comparison.iter_outcomes(tqdm(cases, disable=None)):
        counts[verdict] += 1
        if verdict in ("wrong", "refused"):
            print(f"{verdict}: {case}: {' '.join(detail.split())[:300]}", flush=True)
    summary = ", ".join(f"{counts[label]} {label}" for label in ("right", "refused", "wrong"))
    print(f"{summary}; {counts['absent']} not in PyTorch; {sum(os.times()[:4]):.0f} s of CPU")
    return bool(counts["wrong"])


if __name__ == "__main__":
    sys.exit(main())
