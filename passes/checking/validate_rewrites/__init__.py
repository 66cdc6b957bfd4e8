"""Translation validation of `in-place`, `order` and `stream`: each read must see the same last
write.

`reader` takes a snapshot of each function before and after a pass. For each block that changed,
`reference` executes the old steps symbolically, tracking which op wrote each box of elements, and
`replay` checks the new steps against that trace. Only the size analysis is shared with the passes.
"""

from collections.abc import Generator
from contextlib import contextmanager

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from memplan.analysis.symbols import collect_function_definitions, walk_modules
from memplan.collector import pause_garbage_collector
from memplan.passes.checking.validate_rewrites.errors import UnvalidatedError, ValidationError
from memplan.passes.checking.validate_rewrites.program import Snapshot, Step, are_equal_steps
from memplan.passes.checking.validate_rewrites.reader import SnapshotReader
from memplan.passes.checking.validate_rewrites.replay import Pairings, Replay
from memplan.passes.checking.validate_rewrites.scenarios import (
    DEFAULT_ASSIGNMENTS,
    MULTI_SYMBOL_ASSIGNMENTS,
    find_valid_execution,
    generate_tiling_scenarios,
)
from memplan.passes.checking.validate_rewrites.values import NodeEvaluator, Scenario


@contextmanager
def validate_rewrite(pass_name: str, module: ModuleOp) -> Generator[None]:
    """Wraps a run of the pass `pass_name`, and raises an error unless it preserves the semantics of
    `module`.
    """
    with pause_garbage_collector():
        readers = [SnapshotReader(function) for function in collect_function_definitions(module)]
        snapshots, symbols = (
            [reader.read_original() for reader in readers],
            _collect_symbols(module),
        )
    yield
    try:
        if _collect_symbols(module) != symbols:
            raise ValidationError(module, "has other functions or globals")
        with pause_garbage_collector():
            for reader, old in zip(readers, snapshots):
                new = reader.read_rewritten()
                for block, steps in old.blocks.items():
                    # A removed block is detected through the op that contained it.
                    if block in new.blocks and not are_equal_steps(steps, new.blocks[block]):
                        _BlockValidator(reader.function, old, steps, new, new.blocks[block]).check()
                if old.blocks.keys() - new.blocks.keys():
                    raise ValidationError(
                        reader.function, "is missing a block of the original program"
                    )
    except ValidationError as error:
        raise error.to_user_error(pass_name) from None


def _collect_symbols(module: ModuleOp) -> list[object]:
    return [
        (op, dict(op.properties))
        for nested_module in walk_modules(module)
        for op in nested_module.ops
    ]


class _BlockValidator:
    """Compares the steps of one block `before` and `after` a pass, at several choices of sizes."""

    def __init__(
        self, function: FuncOp, old: Snapshot, before: list[Step], new: Snapshot, after: list[Step]
    ) -> None:
        self.function = function
        self.old, self.before, self.new, self.after = old, before, new, after
        self.pairings: Pairings = {}
        self.checked: list[Scenario] = []

    def check(self) -> None:
        """Raises `ValidationError` if the blocks differ in a default or tiling scenario."""
        for default in DEFAULT_ASSIGNMENTS:
            self._check_scenario(Scenario(default))
            if self.checked and not self.checked[0].used:
                return
        if not self.checked:
            problem = "has a block that fails at all the sizes that were tried"
            raise ValidationError(self.function, problem, UnvalidatedError)
        for default in MULTI_SYMBOL_ASSIGNMENTS if len(self.checked[0].used) > 1 else ():
            self._check_scenario(Scenario(default))
        for scenario in generate_tiling_scenarios(self.checked[0], self.after):
            self._check_scenario(scenario)

    def _check_scenario(self, requested: Scenario) -> None:
        """Compares the blocks at the `requested` sizes, or at nearby ones if the old block traps
        there.
        """
        if any(
            requested.assigned.items() == scenario_checked.used.items()
            for scenario_checked in self.checked
        ):
            return
        if (reference := find_valid_execution(requested, self.old, self.before)) is None:
            return
        scenario = reference.values.scenario
        try:
            Replay(NodeEvaluator(scenario, self.new.shared), reference, self.pairings).run(
                self.after
            )
        except ValidationError as error:
            error.problem += f", when {scenario}" * bool(str(scenario))
            raise
        self.checked.append(scenario)
