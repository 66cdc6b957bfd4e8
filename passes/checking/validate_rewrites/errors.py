"""The exceptions that translation validation raises."""

from xdsl.ir import Operation

from memplan.dialects.locations import format_location, get_op_name
from memplan.errors import MemplanError


class ValidationError(Exception):
    """`op`, in the rewritten program, behaves differently from the original. `problem` says how."""

    def __init__(
        self, op: Operation, problem: str, error_class: type[MemplanError] = MemplanError
    ) -> None:
        super().__init__(problem)
        self.op, self.problem, self.error_class = op, problem, error_class

    def to_user_error(self, pass_name: str) -> MemplanError:
        """Returns the user-facing error, which names the pass `pass_name` and the op's location."""
        problem = f"{get_op_name(self.op)} {self.problem}"
        return self.error_class(
            f"the result of {pass_name} failed validation: {problem}", format_location(self.op)
        )


class UnvalidatedError(MemplanError):
    """Validation was inconclusive: the old program traps at all sizes tried, or a new loop is too
    long.
    """


class Trap(Exception):
    """The program would fail at run time. `gap` is the amount of the violation, which guides the
    search for valid sizes.
    """

    def __init__(self, problem: str, gap: int) -> None:
        super().__init__(problem)
        self.problem, self.gap = problem, gap
