"""Injects faults into the passes, and counts those that the static checks detect.

    python benchmarks/planted_faults.py                  each fault on its witness
    python benchmarks/planted_faults.py --everywhere     and on every other program of its pass
    python benchmarks/planted_faults.py --mutants        mechanical changes to the passes' source

A fault counts only where it miscompiles a program: the NumPy executor then rejects the output of
the pass, or computes a different result from it.
"""

import argparse
import signal
import sys
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path

from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from faults.catalogue import FAULTS
from faults.mutants import MODULES, generate_mutants
from faults.planting import Outcome, Trial, patch_module
from faults.programs import PROGRAMS

_TIMEOUT_SECONDS = 3


@cache
def get_trial(name) -> Trial:
    """Returns the cached `Trial` of the program `name` with its pass."""
    module_pass, build_program = PROGRAMS[name]
    return Trial(module_pass, build_program())


def list_programs(pass_name):
    return [name for name, (module_pass, _) in PROGRAMS.items() if module_pass.name == pass_name]


@contextmanager
def inject_with_timeout(fault):
    """Enters the context `fault` with a CPU timeout, since a faulty pass may not terminate."""

    def raise_timeout(*_):
        raise TimeoutError

    signal.signal(signal.SIGVTALRM, raise_timeout)
    signal.setitimer(signal.ITIMER_VIRTUAL, _TIMEOUT_SECONDS)
    try:
        with fault:
            yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def run_catalogue(everywhere):
    """Injects each fault of `FAULTS`, prints the outcomes, and returns whether all are caught.

    A fault runs on its witness program or, with `everywhere`, on all programs of its pass.
    """
    totals, all_caught = {}, True
    for fault in FAULTS:
        pass_name = get_trial(fault.witness).step.name
        names = list_programs(pass_name) if everywhere else [fault.witness]
        outcomes = {
            name: get_trial(name).classify_fault(inject_with_timeout(fault.inject()))
            for name in names
        }
        missed = [name for name, outcome in outcomes.items() if outcome is Outcome.MISSED]
        witness_outcome = outcomes[fault.witness]
        caught = witness_outcome is Outcome.CAUGHT and not missed
        miscompiled_count = len(missed) + list(outcomes.values()).count(Outcome.CAUGHT)
        totals.setdefault(pass_name, Counter()).update(
            faults=1, caught=caught, miscompiled=miscompiled_count, missed=len(missed)
        )
        all_caught &= caught
        verdict = f"MISSED in {', '.join(missed)}" if missed else witness_outcome.name.lower()
        print(f"{pass_name}: {fault.name}: {verdict}", flush=True)
    _print_table(totals)
    return all_caught


def run_mutants(pass_names, stride):
    """Tests every `stride`th mutant of `pass_names`. Returns whether all miscompiles are caught."""
    totals = {}
    for pass_name in pass_names:
        names, total = list_programs(pass_name), totals.setdefault(pass_name, Counter())
        expected = {name: get_trial(name).run_pass(nullcontext()) for name in names}
        all_mutants = [
            (m, *mutant) for m in MODULES[pass_name] for mutant in generate_mutants(f"passes.{m}")
        ]
        for module, change, source in tqdm(all_mutants[::stride], desc=pass_name, disable=None):
            outcomes = Counter()
            for name in names:
                result = get_trial(name).run_pass(
                    inject_with_timeout(patch_module(f"passes.{module}", source))
                )
                if result is None:
                    outcomes["stopped"] += 1
                    if outcomes["stopped"] > 2:
                        break
                elif not result.is_structurally_equivalent(expected[name]):
                    is_wrong, is_rejected = (
                        get_trial(name).is_wrong(result),
                        bool(get_trial(name).validation_error),
                    )
                    outcomes.update(miscompiled=is_wrong, missed=is_wrong and not is_rejected)
                    if is_wrong and not is_rejected:
                        tqdm.write(f"MISSED in {name}: {change}")
            miscompiles = bool(outcomes["miscompiled"])
            total.update(
                outcomes, tried=1, faults=miscompiles, caught=miscompiles and not outcomes["missed"]
            )
        print(
            f"{pass_name}: {total['faults']} of {total['tried']} mutants miscompile a program",
            flush=True,
        )
    _print_table(totals)
    return not any(total["missed"] for total in totals.values())


def _print_table(totals):
    print("\n| Pass | Faults | Caught | Programs spoilt | Of those, accepted |")
    print("|---|---:|---:|---:|---:|")
    for pass_name, total in totals.items():
        counts = (total[key] for key in ("faults", "caught", "miscompiled", "missed"))
        print(f"| `{pass_name}` | {' | '.join(str(int(count)) for count in counts)} |")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--everywhere", action="store_true")
    parser.add_argument("--mutants", nargs="*", choices=MODULES, metavar="PASS")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take each Nth mutant")
    options = parser.parse_args()
    if options.mutants is None:
        return not run_catalogue(options.everywhere)
    return not run_mutants(options.mutants or MODULES, options.every)


if __name__ == "__main__":
    sys.exit(main())
