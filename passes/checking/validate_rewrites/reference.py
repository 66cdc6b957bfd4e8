"""Symbolically executes a block as it was before the pass, and records what each op reads."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from memplan.dialects.locations import format_location, format_value_name
from memplan.passes.checking.validate_rewrites.accesses import (
    OperandAccess,
    StatementInstance,
    negate_shift,
)
from memplan.passes.checking.validate_rewrites.boxes import Shift, translate_box
from memplan.passes.checking.validate_rewrites.contents import (
    Contents,
    Piece,
    copy_box,
    write_piece,
)
from memplan.passes.checking.validate_rewrites.program import Effect, Node, Operand, Statement, Step
from memplan.passes.checking.validate_rewrites.values import Allocation, NodeEvaluator, StridedView

_READ_ONLY_EFFECTS = ("cf.assert", "memref.load")


@dataclass(frozen=True, eq=False)
class Writer:
    """The source of some data: an output of an original statement, or a shared buffer between two
    effects.
    """

    root: Allocation
    statement: Statement | None = None

    def __str__(self) -> str:
        name = format_value_name(self.root.value)
        if self.statement is None:
            return name
        location = format_location(self.statement.op)
        return f"{name} from {self.statement.op.name}" + f" at {location}" * bool(location)


@dataclass(eq=False)
class StatementRecord:
    """One execution of an original statement: the contents that it read, and the outputs that it
    wrote.
    """

    instance: StatementInstance
    operand_contents: dict[Operand, Contents]
    hazards: set[tuple[Operand, int]]
    writers: list[Writer]
    effect_count: int
    """The number of effects that preceded it, not counting statements."""


class EffectRecord(NamedTuple):
    """One execution of an effect in the original block."""

    effect: Effect
    returned: dict[int, tuple[StridedView, Contents]]
    """For a `func.return`, the view and contents of each local buffer operand, by operand index."""


class Execution:
    """The state that the reference execution and the replay have in common.

    The contents of shared buffers are not tracked per element. Each effect that may write gives
    them new symbolic contents.
    """

    def __init__(self, values: NodeEvaluator) -> None:
        self.values = values
        self.effect_count = 0
        self.shared_write_count = 0

    def get_contents(self, root: Allocation) -> Contents:
        if not root.is_shared:
            return root.contents
        names, key = self.values.scenario.interned, (root, self.shared_write_count)
        if key not in names:
            box = tuple((0, size - 1, 1) for size in root.shape)
            names[key] = (Piece(box, Writer(root), (0,) * len(box)),)
        return names[key]

    def apply_copy(self, source: OperandAccess, target: OperandAccess, shift: Shift) -> None:
        """Copies the contents of `source` to `target`, whose indices are greater by `shift`.

        The data keeps its original writer, so that a pass may add and remove copies.
        """
        box = translate_box(target.box or (), negate_shift(shift))
        target.root.contents = copy_box(
            self.get_contents(source.root), box, target.root.contents, shift
        )

    def count_effect(self, effect: Effect) -> None:
        self.effect_count += 1
        self.shared_write_count += effect.op.name not in _READ_ONLY_EFFECTS

    def find_local_view(self, node: Node) -> StridedView | None:
        """Returns the value of `node` if it is a view of an allocation that is not shared, or else
        None.
        """
        root = node
        while root.kind not in ("alloc", "buffer", "dim") and root.operands:
            root = root.operands[0]
        view: Any = self.values[node] if root.kind == "alloc" else None
        return view if isinstance(view, StridedView) and not view.root.is_shared else None


class ReferenceExecution(Execution):
    """Executes the original block, and records the trace that `Replay` is checked against."""

    def __init__(self, values: NodeEvaluator) -> None:
        super().__init__(values)
        self.records: dict[int, StatementRecord] = {}
        """The record of each statement, by `origin`. Copies and statements with no iterations have
        none.
        """
        self.observable: list[StatementRecord | EffectRecord] = []

    def run(self, steps: list[Step]) -> None:
        for step in steps:
            if isinstance(step, Statement):
                self._execute_statement(step)
            elif isinstance(step, Effect):
                self._execute_effect(step)
            else:
                assert isinstance(step, Node)
                self.values[step]

    def _execute_effect(self, effect: Effect) -> None:
        views = map(
            self.find_local_view, effect.operands if effect.op.name == "func.return" else ()
        )
        returned = {index: (view, view.root.contents) for index, view in enumerate(views) if view}
        self.observable.append(EffectRecord(effect, returned))
        self.count_effect(effect)

    def _execute_statement(self, statement: Statement) -> None:
        instance = StatementInstance(statement, self.values)
        if instance.is_empty:
            return
        if move := instance.match_copy():
            return self.apply_copy(*move)
        outputs = [instance.accesses[output] for output in statement.outputs]
        record = self.records[statement.origin] = StatementRecord(
            instance,
            {
                operand: self.get_contents(access.root)
                for operand, access in instance.accesses.items()
            },
            set(instance.iter_hazards()),
            [Writer(access.root, statement) for access in outputs],
            self.effect_count,
        )
        for (root, _, _, box), writer in zip(outputs, record.writers):
            if not root.is_shared:
                assert box is not None
                root.contents = write_piece(root.contents, Piece(box, writer, (0,) * len(box)))
        if any(access.root.is_shared for access in outputs):
            self.observable.append(record)
            self.shared_write_count += 1
