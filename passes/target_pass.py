"""The base class of passes whose output depends on the processor."""

from dataclasses import dataclass, field, fields
from functools import cached_property

from xdsl.passes import ModulePass

from memplan.target import Target


@dataclass(frozen=True)
class TargetPass(ModulePass):
    """A pass that takes a `Target`.

    The pipeline sets `target`. A command line cannot, so a subclass also declares as options the
    fields of `Target` that it reads, under the same names.
    """

    target: Target | None = field(default=None, kw_only=True)

    @cached_property
    def resolved_target(self) -> Target:
        """`target` if it is set, and otherwise the target that the options describe."""
        names = {option.name for option in fields(self)} & {item.name for item in fields(Target)}
        return self.target or Target(**{name: getattr(self, name) for name in names})
