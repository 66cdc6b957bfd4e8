"""Runs a few seeds of the differential checks that `benchmarks/fuzz.py` runs on many."""

import pytest
from support.agreement import FAMILIES, Oracle, generate_program
from support.hooked_programs import check_with_hooks, generate_tensor_program

from memplan import MemplanError
from memplan.passes import Bufferize, ResultsToArguments


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", range(6))
def test_every_pass_preserves_semantics(family, seed):
    Oracle(generate_program(family, seed)).check_passes()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", range(6, 9))
def test_planned_and_unplanned_builds_agree_in_every_executor(family, seed):
    Oracle(generate_program(family, seed)).check_builds()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", range(9, 12))
def test_lowered_program_frees_every_allocation(family, seed):
    Oracle(generate_program(family, seed)).check_releases()


def test_missing_release_is_detected(monkeypatch):
    monkeypatch.setattr(
        "memplan.passes.planning.convert_memory_to_memref.releases._find_release_points",
        lambda *_: [],
    )
    with pytest.raises(MemplanError, match="leaks"):
        Oracle(generate_program("tensor", 9)).check_releases()


@pytest.mark.parametrize("seed", range(10, 35))
def test_bufferization_of_unsimplified_programs(seed):
    Oracle(generate_program("tensor", seed)).check_passes([Bufferize(), ResultsToArguments()])


def test_tight_memory_limit_is_met_or_rejected():
    Oracle(generate_program("graph", 9)).check_memory_limit()


def test_generation_is_deterministic():
    assert all(
        generate_program(family, 3).text == generate_program(family, 3).text for family in FAMILIES
    )


def test_in_place_write_to_live_tensor_is_detected(monkeypatch):
    monkeypatch.setattr(
        "memplan.passes.tensor.bufferize.decide.InPlaceAnalysis.may_write", lambda *_: True
    )
    with pytest.raises(AssertionError):
        for seed in range(10):
            Oracle(generate_program("tensor", seed)).check_passes([Bufferize()])


@pytest.mark.parametrize("seed", range(4))
def test_hooked_ops_match_linalg(seed):
    assert check_with_hooks(generate_tensor_program(seed), seed) > 0


def test_foreign_op_overwriting_live_input_is_detected(monkeypatch):
    monkeypatch.setattr(
        "memplan.passes.buffer.in_place.declared_pairs._is_ordered_use", lambda *_, **__: True
    )
    with pytest.raises((AssertionError, MemplanError)):
        check_with_hooks(generate_tensor_program(21), 21)
