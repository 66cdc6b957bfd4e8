"""Checks that each injected fault miscompiles a program and is detected at compile time."""

import sys
from contextlib import nullcontext

import pytest
from support.paths import REPOSITORY_ROOT

sys.path.insert(0, str(REPOSITORY_ROOT / "benchmarks"))

from faults.catalogue import FAULTS
from faults.planting import Fault, Outcome
from faults.programs import PROGRAMS
from planted_faults import get_trial


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_injected_fault_is_detected(fault):
    assert get_trial(fault.witness).classify_fault(fault.inject()) is Outcome.CAUGHT


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_without_fault_is_correct_and_accepted(name):
    assert get_trial(name).classify_fault(nullcontext()) is Outcome.HARMLESS


def test_fault_with_missing_source_line_raises():
    with pytest.raises(LookupError, match="out of date"):
        Fault("stale", "passes.buffer.order", "no such line", "", "branches").inject()
