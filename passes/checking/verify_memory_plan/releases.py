"""Checks that no storage is released while an address, a token or a transfer needs its bytes."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

from xdsl.ir import Operation, SSAValue

from memplan.dialects.locations import (
    create_error_at,
    format_location,
    format_value_name,
    get_op_name,
)
from memplan.dialects.memory import AllocStorageOp, AllocTensorOp, KillObjectOp
from memplan.passes.checking.verify_memory_plan.escapes import (
    Escapes,
    ImplicitUse,
    LivenessWithEscapes,
)
from memplan.passes.checking.verify_memory_plan.points_to import PointsTo, is_object


class EarlyReleaseChecker(LivenessWithEscapes):
    """Raises an error at the last kill of a storage that is still borrowed.

    A storage whose bytes outlive its region counts as captured. It is never freed, and so is not
    checked.
    """

    def __init__(self, points_to: PointsTo, escapes: Escapes) -> None:
        super().__init__(points_to, escapes)
        self._references: defaultdict[Hashable, list[AllocStorageOp]] = defaultdict(list)
        self._borrowers: defaultdict[Hashable, list[AllocStorageOp]] = defaultdict(list)
        self._live_reference_counts: Counter[AllocStorageOp] = Counter()
        self._live_borrowers: defaultdict[AllocStorageOp, dict[Hashable, None]] = defaultdict(dict)

    def check(self) -> None:
        in_transfer = {
            origin
            for implicit_use in self.escapes.implicit_uses
            if implicit_use.until
            for origin in implicit_use.origins
        }
        captured = {
            origin
            for implicit_use in self.escapes.implicit_uses
            if not implicit_use.until
            for origin in implicit_use.origins
        }
        for op in (op for op in self.behaviours if isinstance(op, AllocStorageOp)):
            users = (use.operation for use in op.storage.uses)
            tensors = (user.tensor for user in users if isinstance(user, AllocTensorOp))
            referrers = self.points_to.iter_referrers([op.storage, *tensors])
            values = [value for value in referrers if isinstance(value, SSAValue)]
            borrowers = [v for v in values if not (is_object(v) and self.points_to.is_owning(v))]
            users = [use.operation for value in borrowers for use in value.uses]
            users += (
                use.operation
                for v in values
                for use in v.uses
                if self._is_task_terminator(use.operation)
            )
            exited_regions = (user.parent_region() for user in users if user.next_op is None)
            if captured.intersection(values) or any(
                r and r.is_ancestor(op) for r in exited_regions
            ):
                continue
            if borrowers or not in_transfer.isdisjoint(values):
                for value in borrowers:
                    self._borrowers[value].append(op)
                for value in set(values).difference(borrowers):
                    self._references[value].append(op)
        if self._references:
            self.walk(self.points_to.function.body)

    def _is_task_terminator(self, op: Operation) -> bool:
        """Whether `op` is the terminator of a region that runs asynchronously."""
        parent = op.parent_op() if op.next_op is None else None
        behaviour = None if parent is None else self.behaviours.get(parent)
        return behaviour is not None and behaviour.starts is not None

    def get_tracked_operands(self, op: Operation) -> Iterable[SSAValue]:
        return [v for v in op.operands if v in self._references or v in self._borrowers]

    def on_liveness_change(self, value: Hashable, is_live: bool) -> None:
        for storage in self._references.get(value, ()):
            self._live_reference_counts[storage] += 1 if is_live else -1
        for storage in self._find_borrowed_storages(value):
            if is_live:
                self._live_borrowers[storage][value] = None
            else:
                self._live_borrowers[storage].pop(value, None)

    def _find_borrowed_storages(self, value: Hashable) -> list[AllocStorageOp]:
        if not isinstance(value, ImplicitUse):
            return self._borrowers.get(value, [])
        tables = (self._references, self._borrowers)
        storages = (
            op for origin in value.origins for table in tables for op in table.get(origin, ())
        )
        until = value.until
        return [op for op in storages if until and op.parent and op.parent.is_ancestor(until)]

    def on_live_out(self, op: Operation) -> None:
        super().on_live_out(op)
        for storage in self._references.get(op.object, ()) if isinstance(op, KillObjectOp) else ():
            if not self._live_reference_counts[storage] and self._live_borrowers[storage]:
                user = self.live[next(iter(self._live_borrowers[storage]))]
                location = format_location(user)
                user_description = get_op_name(user) + (f" at {location}" if location else "")
                problem = (
                    f"releases {format_value_name(storage.storage)}, "
                    f"whose bytes {user_description} may still use"
                )
                raise create_error_at(op, f"this kill {problem}")
