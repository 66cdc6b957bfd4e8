"""Symbolically executes a rewritten block, and compares what each op reads with the reference
trace.
"""

from typing import Any, NamedTuple

from xdsl.ir import Operation

from memplan.dialects.locations import format_value_name
from memplan.dialects.values import get_element_type
from memplan.passes.checking.validate_rewrites import forms
from memplan.passes.checking.validate_rewrites.accesses import (
    OperandAccess,
    StatementInstance,
    compute_constant_shift,
    make_full_access,
)
from memplan.passes.checking.validate_rewrites.bodies import (
    Pairing,
    can_tile_reduction,
    evaluate_affine_node,
    match_statements,
)
from memplan.passes.checking.validate_rewrites.boxes import Shift, format_box, translate_box
from memplan.passes.checking.validate_rewrites.contents import (
    Contents,
    Piece,
    find_mismatch,
    write_piece,
)
from memplan.passes.checking.validate_rewrites.errors import Trap, UnvalidatedError, ValidationError
from memplan.passes.checking.validate_rewrites.iterations import IterationLimitError, execute_loop
from memplan.passes.checking.validate_rewrites.program import (
    Effect,
    Guard,
    Loop,
    Node,
    Operand,
    Statement,
    Step,
    walk_steps,
)
from memplan.passes.checking.validate_rewrites.reference import (
    EffectRecord,
    Execution,
    ReferenceExecution,
    StatementRecord,
)
from memplan.passes.checking.validate_rewrites.values import Allocation, NodeEvaluator

Pairings = dict[Statement, Pairing | None]


class Tile(NamedTuple):
    """The part of the original statement that a statement executes: iterations of `loop` from
    `start`.

    `loop` is None if the statement is not tiled.
    """

    loop: int | None = None
    start: int = 0


class Replay(Execution):
    """Executes the rewritten block, and raises `ValidationError` where it differs from `reference`.

    A statement that computes the same function of the same data as its original is taken to write
    the same data.
    """

    def __init__(
        self, values: NodeEvaluator, reference: ReferenceExecution, pairings: Pairings
    ) -> None:
        super().__init__(values)
        self.reference, self.pairings = reference, pairings
        self.observed_count = 0
        self.in_loop = False
        self.completed_iterations: dict[Statement, int] = {}
        """For each statement, the number of iterations of its tiled loop that it has executed."""
        self.tiled_loops: dict[Statement, int] = {}

    def run(self, steps: list[Step]) -> None:
        """Executes `steps`, and checks that no effect or assertion of the original block is
        missing.
        """
        self._execute_steps(steps)
        if missing := self.reference.observable[self.observed_count :]:
            raise ValidationError(_get_recorded_op(missing[0]), "no longer runs")
        completed_origins = {
            statement.origin
            for statement in self.completed_iterations
            if self._is_complete(statement)
        }
        for origin, record in self.reference.records.items():
            if record.instance.statement.assertions and origin not in completed_origins:
                raise ValidationError(
                    _get_recorded_op(record), "no longer makes all its assertions"
                )

    def _is_complete(self, statement: Statement) -> bool:
        """Returns whether the tiles of `statement` have covered all iterations of its original."""
        loop, extents = (
            self.tiled_loops.get(statement),
            self._get_record(statement).instance.extents,
        )
        return loop is None or self.completed_iterations[statement] == extents[loop]

    def _get_record(self, statement: Statement) -> StatementRecord:
        return self.reference.records[statement.origin]

    def _execute_steps(self, steps: list[Step]) -> None:
        for step in steps:
            if isinstance(step, Guard):
                self._execute_steps(step.then if self.values[step.condition] else step.otherwise)
                continue
            try:
                if isinstance(step, Node):
                    self.values[step]
                elif isinstance(step, Statement):
                    self._execute_statement(step)
                elif isinstance(step, Loop):
                    self._execute_loop(step)
                else:
                    self._execute_effect(step)
            except Trap as trap:
                if not isinstance(step, Node):
                    raise ValidationError(step.op, trap.problem) from None
                name = format_value_name(_find_root_node(step).data.value)
                raise ValidationError(step.data.value.owner, f"of {name} {trap.problem}") from None

    def _execute_loop(self, loop: Loop) -> None:
        first, end, step = (self.values[bound] for bound in loop.bounds)
        self.values.require(step > 0, "has a step that is not positive", step)
        statements = [
            inner_step for inner_step in walk_steps(loop.steps) if isinstance(inner_step, Statement)
        ]
        roots = dict.fromkeys(
            _find_root_node(s.operands[index]) for s in statements for index in s.outputs
        )
        carried = [self.values[root].root for root in roots if not root.varies_by_iteration]

        def execute_iteration(iteration: int) -> None:
            self.values.start_iteration(loop.induction_variable, first + iteration * step)
            self._execute_steps(loop.steps)

        self.in_loop = True
        try:
            execute_loop(
                execute_iteration, -((first - end) // step), carried, self.completed_iterations
            )
        except IterationLimitError:
            raise ValidationError(
                loop.op, "has too many iterations to validate", UnvalidatedError
            ) from None
        self.in_loop = False

    def _match_next_observable(
        self, op: Operation, actual: object
    ) -> StatementRecord | EffectRecord:
        """Checks that `actual`, from `op`, is the next observable event of the reference, and
        returns that event.
        """
        observable = self.reference.observable
        if self.in_loop or self.observed_count == len(observable):
            raise ValidationError(op, "has a side effect that the original program lacks")
        expected = observable[self.observed_count]
        if actual is not (expected.effect.op if isinstance(expected, EffectRecord) else expected):
            raise ValidationError(
                op, f"has an effect in the turn of {_get_recorded_op(expected).name}"
            )
        self.observed_count += 1
        return expected

    def _execute_effect(self, effect: Effect) -> None:
        """Checks that `effect` matches the next original effect, in its op and in its operand
        values.
        """
        record, op = self._match_next_observable(effect.op, effect.op), effect.op
        assert isinstance(record, EffectRecord)
        if record.effect.signature != effect.signature or len(record.effect.operands) != len(
            effect.operands
        ):
            raise ValidationError(op, "has different attributes, types or operand count")
        root_mapping: dict[Allocation, Allocation] = {}
        for index, (old, new) in enumerate(zip(record.effect.operands, effect.operands)):
            view, name = (
                self.find_local_view(new) if record.returned else None,
                format_value_name(op.operands[index]),
            )
            if index not in record.returned:
                if view or (old is not new and self.reference.values[old] != self.values[new]):
                    raise ValidationError(op, f"has another value for its operand {name}")
                continue
            old_view, contents = record.returned[index]
            has_same_layout = (
                view and view[1:] == old_view[1:] and view.root.shape == old_view.root.shape
            )
            if not view or not has_same_layout or view.root.value.type != old_view.root.value.type:
                raise ValidationError(op, f"returns {name} with another shape or layout")
            if (
                root_mapping.setdefault(view.root, old_view.root),
                root_mapping.setdefault(old_view.root, view.root),
            ) != (
                old_view.root,
                view.root,
            ):
                raise ValidationError(
                    op, f"returns {name}, whose aliasing with other results changed"
                )
            self._compare_contents(
                op, "returns", make_full_access(view), contents, (0,) * len(view.indices)
            )
        self.count_effect(effect)

    def _execute_statement(self, statement: Statement) -> None:
        """Checks one execution of `statement` against its original, then records its writes."""
        instance, op = StatementInstance(statement, self.values), statement.op
        if instance.is_empty:
            return
        record = self.reference.records.get(statement.origin)
        is_copy = record is None or op.name == "memref.copy"
        if is_copy and (move := instance.match_copy()):
            return self.apply_copy(*move)
        target = instance.accesses[statement.outputs[0]].name
        if record is None:
            raise ValidationError(op, f"writes {target} but matches no op of the original program")
        old = record.instance
        if statement not in self.pairings:
            self.pairings[statement] = match_statements(old.statement, statement)
        if (pairing := self.pairings[statement]) is None:
            raise ValidationError(op, f"computes something else for {target}")
        if self.effect_count < record.effect_count:
            raise ValidationError(op, f"writes {target} ahead of an effect that it followed")
        tile = self._infer_tile(instance, old, target)
        self._compare_scalars(instance, pairing, tile, target)
        outputs = list(zip(old.statement.outputs, statement.outputs))
        shifts = {
            operand_pair: self._compute_shift(instance, old, *operand_pair, tile)
            for operand_pair in (*pairing.reads, *outputs)
        }
        self._compare_hazards(instance, record, shifts, tile)
        is_reduction_tiled = tile.loop in statement.reductions
        if is_reduction_tiled and not can_tile_reduction(statement, tile.loop or 0):
            raise ValidationError(op, f"changes the order of a reduction into {target}")
        writers = dict(zip(outputs, record.writers))
        # An output that only partly fills its box, or continues a reduction, depends on its
        # previous contents.
        updated = [
            operand_pair
            for operand_pair in outputs
            if is_reduction_tiled or not instance.writes_entire_box(operand_pair[1])
        ]
        compared: list[tuple[Any, Any]] = [*pairing.reads, *updated]
        for operand_pair in dict.fromkeys(compared):
            access, shift, expected = (
                instance.accesses[operand_pair[1]],
                shifts[operand_pair],
                record.operand_contents[operand_pair[0]],
            )
            if is_reduction_tiled and tile.start > 0 and operand_pair in writers:
                box = translate_box(access.box or (), shift)
                expected = (Piece(box, writers[operand_pair], (0,) * len(shift), tile.start),)
            elif operand_pair not in pairing.reads and instance.writes_entire_box(operand_pair[1]):
                continue
            self._compare_contents(op, "reads", access, expected, shift)
        self._record_writes(
            instance, record, [shifts[operand_pair] for operand_pair in outputs], tile
        )

    def _infer_tile(
        self, instance: StatementInstance, old: StatementInstance, output_name: str
    ) -> Tile:
        """Returns the tile of `old` that `instance` executes, assuming that tiles run in increasing
        order.

        The assumption is safe: if it is wrong, the comparison of the reads fails.
        """
        statement = instance.statement
        tiled_axes = [
            axis for axis, extent in enumerate(instance.extents) if extent != old.extents[axis]
        ]
        start = self.completed_iterations.setdefault(statement, 0)
        if not tiled_axes:
            return Tile()
        loop = self.tiled_loops.setdefault(statement, tiled_axes[0])
        self.completed_iterations[statement] = start + instance.extents[loop]
        if tiled_axes != [loop] or self.completed_iterations[statement] > old.extents[loop]:
            raise ValidationError(
                statement.op, f"runs iterations for {output_name} that the original op lacks"
            )
        return Tile(loop, start)

    def _compare_scalars(
        self, new: StatementInstance, pairing: Pairing, tile: Tile, output_name: str
    ) -> None:
        """Checks that `new` uses the same scalar and index values as its original in `tile`."""
        old_values, loops = self.reference.values, forms.make_identity_forms(len(new.extents))
        is_equal = all(old_values[a] == self.values[b] for a, b in pairing.scalars)
        for a, b in pairing.indices:
            old_index = evaluate_affine_node(a, old_values, _shift_to_tile(loops, tile, len(loops)))
            is_equal &= (
                forms.compute_constant_difference(
                    old_index, evaluate_affine_node(b, self.values, loops), new.extents
                )
                == 0
            )
        if not is_equal:
            raise ValidationError(
                new.statement.op, f"computes {output_name} from another scalar or index"
            )

    def _compute_shift(
        self,
        new: StatementInstance,
        old: StatementInstance,
        old_operand: Operand,
        new_operand: Operand,
        tile: Tile,
    ) -> Shift:
        """Returns the constant index offset from the elements that `new` accesses to those that
        `old` did.
        """
        old_access, new_access = old.accesses[old_operand], new.accesses[new_operand]
        if isinstance(new_operand, Node):
            indices = old_access.indices if old_access.extents == new_access.extents else None
        else:
            indices = _shift_to_tile(old_access.indices, tile, len(new.extents))
        shift = (
            None
            if indices is None
            else compute_constant_shift(indices, new_access.indices, new_access.extents)
        )
        if shift is None or get_element_type(old_access.root.value) != get_element_type(
            new_access.root.value
        ):
            raise ValidationError(
                new.statement.op, f"has a different access pattern for {new_access.name}"
            )
        return shift

    def _compare_hazards(
        self,
        new: StatementInstance,
        record: StatementRecord,
        shifts: dict[tuple[Operand, Operand], Shift],
        tile: Tile,
    ) -> None:
        """Checks that `new` may read its own writes only where its original did, and in the same
        order.
        """
        hazards, old = set(new.iter_hazards()), record.instance
        if not hazards and not record.hazards:
            return
        for outputs in zip(old.statement.outputs, new.statement.outputs):
            for operand_pair, shift in shifts.items():
                old_hazard, new_hazard = zip(operand_pair, outputs)
                if old_hazard not in record.hazards and new_hazard not in hazards:
                    continue
                read, write = (new.accesses[operand] for operand in new_hazard)
                old_read, old_write = (old.accesses[operand] for operand in old_hazard)
                if read.root is write.root:
                    is_preserved = old_read.root is old_write.root and shift == shifts[outputs]
                else:
                    is_preserved = (read.root, write.root) == (old_read.root, old_write.root)
                if not is_preserved or not (
                    tile.loop is None or _is_tile_local(new, *new_hazard, tile.loop)
                ):
                    raise ValidationError(
                        new.statement.op, f"overwrites {read.name} while it reads it"
                    )

    def _record_writes(
        self, new: StatementInstance, record: StatementRecord, shifts: list[Shift], tile: Tile
    ) -> None:
        """Records the outputs of `new` as data from the original's writers. A write to a shared
        buffer must be unchanged.
        """
        statement, old, partial_term_count = new.statement, record.instance, 0
        is_reduction_tiled = tile.loop in statement.reductions
        if is_reduction_tiled and not self._is_complete(statement):
            partial_term_count = self.completed_iterations[statement]
        is_shared = False
        for old_output, new_output, writer, shift in zip(
            old.statement.outputs, statement.outputs, record.writers, shifts
        ):
            access, old_access = new.accesses[new_output], old.accesses[old_output]
            if access.root.is_shared or old_access.root.is_shared:
                is_shared = True
                if access.root is not old_access.root or any(shift) or tile.loop is not None:
                    problem = f"writes {access.name}{format_box(access.box or ())}"
                    expected = f"{old_access.name}{format_box(old_access.box or ())}"
                    raise ValidationError(statement.op, f"{problem} in the place of {expected}")
            elif (
                tile.loop is not None
                and not is_reduction_tiled
                and not new.writes_entire_box(new_output)
            ):
                raise ValidationError(
                    statement.op, f"writes a tile of {access.name} that is not a strided box"
                )
            else:
                piece = Piece(access.box or (), writer, shift, partial_term_count)
                access.root.contents = write_piece(access.root.contents, piece)
        if is_shared:
            self._match_next_observable(statement.op, record)
            self.shared_write_count += 1

    def _compare_contents(
        self, op: Operation, verb: str, access: OperandAccess, expected: Contents, shift: Shift
    ) -> None:
        """Raises `ValidationError` unless the box of `access` contains `expected`, at indices
        offset by `shift`.

        `verb` describes the access of `op` in the message.
        """
        mismatch = access.box is not None and find_mismatch(
            self.get_contents(access.root), access.box, expected, shift
        )
        if mismatch:
            actual_text, expected_text = map(_describe_piece, mismatch)
            if actual_text == expected_text:
                actual_text += " at another time"
            region_text = f"{access.name}{format_box(mismatch[0].box)}"
            raise ValidationError(
                op,
                f"{verb} {region_text}, which holds {actual_text} and should hold {expected_text}",
            )


def _shift_to_tile(indices: forms.AffineForms, tile: Tile, loop_count: int) -> forms.AffineForms:
    if tile.loop is None:
        return indices
    return tuple([forms.shift_loop(form, tile.loop, tile.start, loop_count) for form in indices])


def _is_tile_local(instance: StatementInstance, read: Operand, write: Operand, loop: int) -> bool:
    """Returns whether each iteration of `loop` reads, through `read`, only the slice that it writes
    through `write`.
    """
    pairs = zip(instance.accesses[read].indices, instance.accesses[write].indices)
    return not isinstance(read, Node) and any(
        a == b and [term for term, _ in a.terms] == [loop] for a, b in pairs
    )


def _find_root_node(node: Node) -> Node:
    while node.kind not in ("alloc", "buffer"):
        node = node.operands[0]
    return node


def _get_recorded_op(observed: StatementRecord | EffectRecord) -> Operation:
    return (
        observed.effect.op if isinstance(observed, EffectRecord) else observed.instance.statement.op
    )


def _describe_piece(piece: Piece) -> str:
    if piece.writer is None:
        return "nothing"
    prefix = f"the first {piece.partial_term_count} terms of " if piece.partial_term_count else ""
    return f"{prefix}{format_box(translate_box(piece.box, piece.shift))} of {piece.writer}"
