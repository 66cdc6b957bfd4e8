"""Tests of the packer: its heuristics, its exact search against brute force, and validation."""

import itertools
import logging
import random
import subprocess
import sys

import pytest

from memplan import MemplanError
from memplan.packing import Buffer, InvalidBufferError, heuristics, pack, restarts
from memplan.packing.check import verify_placement
from memplan.packing.problem import Problem
from memplan.packing.search import Search


def compute_live_times(buffer):
    gap_times = {t for start, end in buffer.gaps for t in range(start, end)}
    return set(range(buffer.lower, buffer.upper)) - gap_times


def overlaps(a, a_offset, b, b_offset):
    shared_bytes = min(a_offset + a.size, b_offset + b.size) - max(a_offset, b_offset)
    return shared_bytes > 0 and bool(compute_live_times(a) & compute_live_times(b))


def assert_valid(buffers, offsets, base=0):
    for buffer, offset in zip(buffers, offsets, strict=True):
        assert offset >= base and offset % buffer.alignment == 0
        assert buffer.offset in (None, offset)
    for first, second in itertools.combinations(zip(buffers, offsets), 2):
        assert not overlaps(*first, *second)


def fits_by_brute_force(buffers, base, limit, offsets=()):
    """Returns whether `buffers` fit between `base` and `limit`, by trying every offset."""
    if len(offsets) == len(buffers):
        return True
    buffer = buffers[len(offsets)]
    return any(
        fits_by_brute_force(buffers, base, limit, (*offsets, offset))
        for offset in range(base, limit - buffer.size + 1)
        if offset % buffer.alignment == 0
        and buffer.offset in (None, offset)
        and not any(overlaps(buffer, offset, *other) for other in zip(buffers, offsets))
    )


def generate_buffers(rng, count, horizon, base=0):
    alignments = rng.choice([[1], [1, 2, 3], [2], [2, 4]])
    buffers = []
    while len(buffers) < count:
        lower = rng.randrange(horizon)
        upper = lower + rng.randint(1, 4)
        gap = sorted(rng.randint(lower, upper) for _ in range(2))
        alignment = rng.choice(alignments)
        gaps = (tuple(gap),) if rng.random() < 0.25 else ()
        buffer = Buffer(rng.randint(1, 4), lower, upper, alignment, gaps)
        if buffers and rng.random() < 0.25:  # Equal lifetimes exercise symmetry breaking.
            buffer = buffers[-1]._replace(size=buffer.size, offset=None)
        offset = (base + rng.randrange(3)) * buffer.alignment
        fixed = [other for other in buffers if other.offset is not None]
        if rng.random() < 0.12 and not any(overlaps(buffer, offset, b, b.offset) for b in fixed):
            buffer = buffer._replace(offset=offset)
        buffers.append(buffer)
    return buffers


def generate_perfect_packing(seed, side=24):
    """Returns buffers that tile a square exactly, so they need exactly `side` bytes."""
    rng, skyline, buffers = random.Random(seed), [0] * side, []
    while (level := min(skyline)) < side:
        lower = upper = skyline.index(level)
        while upper < side and skyline[upper] == level and (upper == lower or rng.random() < 0.8):
            upper += 1
        size = min(side - level, rng.randint(1, side // 3))
        skyline[lower:upper] = [level + size] * (upper - lower)
        buffers.append(Buffer(size, lower, upper))
    return buffers


@pytest.mark.parametrize("batch", range(4))
def test_search_matches_brute_force(batch):
    rng = random.Random(batch)
    for _ in range(60):
        base = rng.choice([0, 0, 1])
        buffers = generate_buffers(rng, rng.randint(2, 6), 6, base)
        packing = pack(buffers, base=base, minimize=True)
        assert_valid(buffers, packing.offsets, base)
        assert packing.optimal
        assert not fits_by_brute_force(buffers, base, base + packing.height - 1)
        assert pack(buffers, base=base, capacity=packing.height).fits
        assert pack(buffers, base=base, capacity=packing.height - 1).impossible


def test_search_without_heuristics_finds_optimum():
    """Starts from a poor solution and no lower bound, so heuristics cannot mask a search bug."""
    rng = random.Random(7)
    for _ in range(150):
        buffers = [b for b in generate_buffers(rng, 6, 6) if compute_live_times(b)]
        problem, original_indices = Problem.from_buffers(buffers, 0)
        search = Search(problem, problem.size * 0 + 60, 0, lambda steps: None)
        search.minimize(10**9)
        assert_valid([buffers[i] for i in original_indices], search.offsets.tolist())
        assert problem.compute_top(search.offsets) == search.lowest_top
        assert not fits_by_brute_force(buffers, 0, search.lowest_top - 1)


@pytest.mark.parametrize("seed", range(8))
def test_search_solves_perfect_packings(seed):
    packing = pack(generate_perfect_packing(seed), capacity=24)
    assert packing.fits and packing.optimal
    assert_valid(generate_perfect_packing(seed), packing.offsets)


def find_packing_that_heuristics_miss():
    return next(
        p
        for p in map(generate_perfect_packing, range(99))
        if not pack(p, capacity=24, effort=0).fits
    )


def test_exhausted_budget_is_not_reported_as_impossible():
    packing = pack(find_packing_that_heuristics_miss(), capacity=24, effort=0)
    assert not (packing.fits or packing.impossible or packing.optimal)
    assert packing.lower_bound == 24 < packing.height


def test_native_and_interpreted_searches_give_the_same_offsets(monkeypatch, caplog):
    pytest.importorskip("numba")
    rng = random.Random(3)
    problems = [
        find_packing_that_heuristics_miss(),
        *(generate_buffers(rng, 12, 8) for _ in range(10)),
    ]
    monkeypatch.setattr(restarts, "_INTERPRETED_STEPS", 0)
    native = [pack(buffers, minimize=True, effort=1e-4) for buffers in problems]
    monkeypatch.setitem(sys.modules, "numba", None)
    restarts._compile_search.cache_clear()
    with caplog.at_level(logging.WARNING):
        assert [pack(buffers, minimize=True, effort=1e-4) for buffers in problems] == native
    restarts._compile_search.cache_clear()
    assert caplog.text.count("memplan[search]") == 1


def test_every_heuristic_is_valid():
    rng = random.Random(1)
    for count in (1, 5, 40, 150):
        buffers = generate_buffers(rng, count, 30, base=3)
        problem, original_indices = Problem.from_buffers(buffers, 3)
        for offsets in itertools.islice(heuristics._generate_placements(problem), 0, None, 3):
            assert_valid([buffers[i] for i in original_indices], offsets.tolist(), base=3)


def test_offsets_are_independent_of_buffer_order():
    rng = random.Random(2)
    buffers = generate_buffers(rng, 80, 20)
    shuffled = rng.sample(buffers, len(buffers))
    assert sorted(pack(buffers).offsets) == sorted(pack(shuffled).offsets)


def test_chain_with_long_lived_buffer_reaches_lower_bound():
    buffers = [Buffer(5, 0, 10**6), *(Buffer(64, t, t + 2) for t in range(5000))]
    assert pack(buffers).height == 133


def test_lifetime_gap_is_reused_by_another_buffer():
    assert pack([Buffer(8, 0, 9, gaps=((3, 5),)), Buffer(8, 3, 5)]).offsets == (0, 0)
    assert pack([Buffer(8, 0, 9, gaps=((3, 5),)), Buffer(8, 3, 6)]).height == 16


def test_alignment_is_absolute_and_height_is_relative_to_base():
    packing = pack([Buffer(4, 0, 1, alignment=6)], base=100)
    assert (packing.offsets, packing.height, packing.optimal) == ((102,), 6, True)


def test_empty_inputs_need_no_space():
    assert pack([], capacity=0).fits
    assert pack([Buffer(0, 0, 5, alignment=8)], base=1, capacity=0).fits
    assert pack([Buffer(9, 2, 2), Buffer(4, 0, 5)]).height == 9


@pytest.mark.parametrize(
    ("buffer", "message"),
    [
        (Buffer(-1, 0, 1), "negative"),
        (Buffer(1.5, 0, 1), "whole number, got 1.5"),
        (Buffer(1, 2, 1), "reversed"),
        (Buffer(1, 0, 1 << 70), "64 bits"),
        (Buffer(1 << 64, 0, 1), "2\\^60"),
        (Buffer(1, 0, 1, alignment=0), "alignment"),
        (Buffer(1, 0, 4, gaps=((3, 9),)), "gap 3-9"),
        (Buffer(1, 0, 1, offset=-4), "below the base"),
        (Buffer(1, 0, 1, alignment=4, offset=6), "multiple"),
        (Buffer(1, 0, 1, offset=3), "overlap buffer 0"),
    ],
)
def test_malformed_buffer_error_names_buffer(buffer, message):
    with pytest.raises(InvalidBufferError, match=f"buffer 1: .*{message}"):
        pack([Buffer(4, 0, 1, offset=0), buffer])


@pytest.mark.parametrize("options", [{"base": -1}, {"capacity": 1.5}, {"effort": float("nan")}])
def test_malformed_options(options):
    with pytest.raises(MemplanError, match=next(iter(options))):
        pack([], **options)


def test_validation_matches_pairwise_comparison():
    rng, rejected_count = random.Random(5), 0
    for _ in range(300):
        buffers = generate_buffers(rng, 6, 6)
        offsets = list(pack(buffers).offsets)
        offsets[rng.randrange(6)] += rng.randint(-2, 2)
        try:
            assert_valid(buffers, offsets)
        except AssertionError:
            rejected_count += 1
            with pytest.raises(AssertionError):
                verify_placement(buffers, offsets, 0, 99)
        else:
            verify_placement(buffers, offsets, 0, 99)
    assert 50 < rejected_count < 290


def test_packing_imports_no_compiler_library():
    program = (
        "import sys, memplan.cli.pack; from memplan.packing import *; pack([Buffer(1, 0, 1)]);"
        "assert not {'xdsl', 'llvmlite', 'numba'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
