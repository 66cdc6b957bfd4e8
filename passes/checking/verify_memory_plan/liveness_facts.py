"""The verifier's implementation of the liveness queries that `SpaceUsage` makes."""

from collections import defaultdict
from collections.abc import Hashable

from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue

from memplan.interfaces.behaviour import Behaviour
from memplan.passes.checking.verify_memory_plan.escapes import Escapes
from memplan.passes.checking.verify_memory_plan.invocations import Invocations
from memplan.passes.checking.verify_memory_plan.points_to import PointsTo


class VerifierLivenessFacts:
    """Implements the `LivenessFacts` protocol for one function from the verifier's analyses."""

    def __init__(self, points_to: PointsTo, escapes: Escapes, invocations: Invocations) -> None:
        self._points_to, self._invocations = points_to, invocations
        self._waits = escapes.waits
        self._retained_until: defaultdict[Hashable, list[Operation | None]] = defaultdict(list)
        for implicit_use in escapes.implicit_uses:
            for origin in implicit_use.origins:
                self._retained_until[origin].append(implicit_use.until)

    def get_behaviour(self, op: Operation) -> Behaviour:
        return self._points_to.behaviours[op]

    def get_invoked_functions(self, op: Operation) -> list[FuncOp]:
        return self._invocations.invoked.get(op, [])

    def find_users(self, *values: SSAValue) -> list[Operation] | None:
        """Returns the ops that need `values` to be live, or None if one of `values` escapes the
        function.
        """
        users: list[Operation | None] = []
        for referrer in self._points_to.iter_referrers(values):
            users += self._retained_until.get(referrer, ())
            users += (
                (use.operation for use in referrer.uses) if isinstance(referrer, SSAValue) else ()
            )
        ops = [op for op in users if op is not None and not isinstance(op, ReturnOp)]
        return ops if len(ops) == len(users) else None

    def find_waits(self, start: Operation) -> list[Operation] | None:
        """Returns the ops that wait for the asynchronous op `start`, or None if it may never be
        awaited.
        """
        if start not in self._waits and (token := self.get_behaviour(start).starts):
            return self.find_users(token.value)
        return None if (wait := self._waits[start]) is None else [wait]
