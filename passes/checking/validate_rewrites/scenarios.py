"""Chooses the concrete sizes at which a block with dynamic extents is validated."""

from collections.abc import Callable, Hashable, Iterator
from math import inf

from memplan.passes.checking.validate_rewrites.errors import Trap
from memplan.passes.checking.validate_rewrites.induction import Horizon, make_linear
from memplan.passes.checking.validate_rewrites.program import (
    Guard,
    Loop,
    Node,
    Snapshot,
    Step,
    walk_nodes,
    walk_steps,
)
from memplan.passes.checking.validate_rewrites.reference import ReferenceExecution
from memplan.passes.checking.validate_rewrites.values import NodeEvaluator, Scenario

_LARGE_SIZE = 1_000_003
_MAX_ATTEMPTS = 200
_SCALES = (1, 2, 4, 16, 64)
_MAX_UNPRODUCTIVE_RANGES = 512
_BOUNDARY_ITERATION_COUNT = 48

DEFAULT_ASSIGNMENTS: tuple[Callable[[int], int], ...] = (
    lambda symbol_index: 11 + 3 * (symbol_index % 8),
    lambda symbol_index: _LARGE_SIZE - 5 * symbol_index,
    lambda symbol_index: 1,
    lambda symbol_index: 0,
)
"""Functions from a symbol's index to its value: distinct small sizes, large sizes, ones and zeros.

Each value is then clamped to the symbol's bounds.
"""

MULTI_SYMBOL_ASSIGNMENTS: tuple[Callable[[int], int], ...] = (
    lambda symbol_index: 9 - symbol_index % 8,
    lambda symbol_index: symbol_index % 8,
)
"""Extra assignments for several symbols: decreasing, and consecutive so that slices partly overlap.
"""


def find_valid_execution(
    scenario: Scenario, snapshot: Snapshot, steps: list[Step]
) -> ReferenceExecution | None:
    """Executes the original `steps` in `scenario` or, if that traps, searches for nearby sizes that
    work.

    Returns None if no such sizes are found.
    """
    reference, trap = _try_execute(scenario, snapshot, steps)
    candidates = _iter_neighbors(scenario, trap)
    for _ in range(_MAX_ATTEMPTS):
        if trap is None or (candidate := next(candidates, None)) is None:
            break
        execution, failure = _try_execute(candidate, snapshot, steps)
        progress = execution.values.passed_check_count - reference.values.passed_check_count
        if failure is None or (progress, abs(trap.gap)) > (0, abs(failure.gap)):
            reference, trap, candidates = execution, failure, _iter_neighbors(candidate, failure)
    return None if trap else reference


def _try_execute(
    scenario: Scenario, snapshot: Snapshot, steps: list[Step]
) -> tuple[ReferenceExecution, Trap | None]:
    """Executes `steps` in `scenario`, and returns the execution and its trap, if any."""
    reference = ReferenceExecution(values := NodeEvaluator(scenario, snapshot.shared))
    try:
        for condition in snapshot.preconditions:
            nodes = list(walk_nodes([condition]))
            if any(map(_is_float_comparison, nodes)):
                continue  # floats are opaque symbols here, so no choice of sizes satisfies it
            tests = (n for n in nodes if n.kind in ("less", "equal"))
            gaps = [values[n.operands[0]] - values[n.operands[1]] for n in tests]
            values.require(values[condition], "fails", next(iter(gaps), 0) or 1)
        reference.run(steps)
    except Trap as trap:
        return reference, trap
    return reference, None


def _is_float_comparison(node: Node) -> bool:
    return node.kind == "scalar" and node.data.spec.name == "cmpf"


def _iter_neighbors(scenario: Scenario, trap: Trap | None) -> Iterator[Scenario]:
    """Yields variants of `scenario` that each change one symbol, mostly by a multiple of the gap of
    `trap`.

    The most recently used symbols are changed first, and explicitly assigned symbols last.
    """
    used, gap = scenario.used, trap.gap if trap else 0
    symbols = sorted(reversed(used), key=scenario.assigned.__contains__)
    for scale in _SCALES:
        for symbol in symbols:
            values = [used[symbol] - gap * scale, used[symbol] + gap * scale]
            values += [*used.values(), 0, used[symbol] + 1] * (scale == 1)
            for value in dict.fromkeys(values):
                if value != used[symbol]:
                    yield Scenario(scenario.default, {**used, symbol: value})


def generate_tiling_scenarios(typical: Scenario, steps: list[Step]) -> Iterator[Scenario]:
    """Returns scenarios that together exercise every kind of iteration of each new loop in `steps`.

    Each varies one symbol that the loop's control flow depends on, and otherwise has the defaults
    of `typical`.
    """
    loops = {_collect_control_nodes(loop): loop for loop in steps if isinstance(loop, Loop)}
    cases: dict[tuple[Node, int], None] = {}
    for (bounds, comparisons), loop in loops.items():
        for symbol in walk_nodes([*bounds, *comparisons]):
            if symbol in typical.used:
                sizes = _find_covering_sizes(typical, symbol, loop, comparisons)
                cases |= dict.fromkeys((symbol, size) for size in sizes)
    return (Scenario(typical.default, {symbol: size}) for symbol, size in cases)


def _collect_control_nodes(loop: Loop) -> tuple[tuple[Node, ...], tuple[Node, ...]]:
    """Returns the bounds of `loop`, and the comparisons whose results may vary between its
    iterations.
    """
    inner = walk_steps(loop.steps)
    roots = [
        s.condition if isinstance(s, Guard) else s for s in inner if isinstance(s, Node | Guard)
    ]
    compared = (n for n in walk_nodes(roots) if n.kind in ("min", "max", "less", "equal"))
    return loop.bounds, tuple(sorted((n for n in compared if n.varies_by_iteration), key=id))


def _find_covering_sizes(
    typical: Scenario, symbol: Node, loop: Loop, comparisons: tuple[Node, ...]
) -> list[int]:
    """Returns values of `symbol` that together exercise each kind of iteration of `loop`.

    Scans upward through the ranges of sizes in which all `comparisons` have constant results, until
    the trip count has changed twice without a new kind. Then greedily picks range endpoints so that
    each kind occurs at both a lowest and a highest size.
    """
    coverage: dict[int, set[Hashable]] = {}
    seen_kinds: set[Hashable] = set()
    size, trip_counts, unproductive_count = max(0, symbol.data.interval.low or 0), set(), 0
    while len(trip_counts) < 3 and unproductive_count < _MAX_UNPRODUCTIVE_RANGES:
        horizon = Horizon()
        scenario = Scenario(
            typical.default, {**typical.used, symbol: make_linear(size, 1, horizon)}
        )
        try:
            trip_count, kinds = _classify_iterations(
                NodeEvaluator(scenario, None), loop, comparisons
            )
        except Trap:
            trip_count, kinds = 0, set()
        last = size if horizon.steps == inf else size + int(horizon.steps) - 1
        for end, name in (size, "lowest"), (last, "highest"):
            coverage.setdefault(end, set()).update((kind, name) for kind in kinds)
        trip_counts, unproductive_count = (
            ({*trip_counts, trip_count}, unproductive_count + 1)
            if kinds <= seen_kinds
            else ({trip_count}, 0)
        )
        seen_kinds |= kinds
        if horizon.steps == inf:
            break
        size = last + 1
    missing = set().union(*coverage.values())
    sizes = []
    while missing:
        sizes.append(max(coverage, key=lambda size: len(coverage[size] & missing)))
        missing -= coverage[sizes[-1]]
    return sorted(sizes)


def _classify_iterations(
    values: NodeEvaluator, loop: Loop, comparisons: tuple[Node, ...]
) -> tuple[int, set[Hashable]]:
    """Returns the trip count of `loop`, and the kinds of the iterations near its start and end.

    A kind is whether the iteration is first or last, and the result of each of `comparisons`.
    """
    first, end, step = (values[node] for node in loop.bounds)
    values.require(step > 0, "does not end", step)
    trip_count = int(-((first - end) // step))
    iterations, kinds = range(trip_count), set()
    for index in {
        *iterations[:_BOUNDARY_ITERATION_COUNT],
        *iterations[-_BOUNDARY_ITERATION_COUNT:],
    }:
        values.start_iteration(loop.induction_variable, first + index * step)
        pairs = ([values[node] for node in comparison.operands] for comparison in comparisons)
        kinds.add((index == 0, index == trip_count - 1, *((a > b) - (a < b) for a, b in pairs)))
    return trip_count, kinds
