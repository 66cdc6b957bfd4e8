"""The dialect and the passes that memplan registers through the `xdsl.universe` entry point.

Every run of `xdsl-opt` loads this file, whatever xDSL's version. So the rest of memplan is imported
only when its dialect or one of its passes is used.
"""

from functools import partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.universe import Universe

from memplan import dialects
from memplan.dialects import xdsl_version
from memplan.errors import MemplanError
from memplan.passes import ALL_PASSES


def _load_pass(name: str) -> type[ModulePass]:
    """Returns the pass called `name`, or a failing stub if xDSL's version is unsupported."""
    try:
        with xdsl_version.check_xdsl_version():
            from memplan.passes.hosted import create_hosted_pass

            return create_hosted_pass(name)
    except MemplanError as error:
        return _create_failing_pass(name, error.format_diagnostic())


def _create_failing_pass(pass_name: str, message: str) -> type[ModulePass]:
    """Returns a pass class that exits with `message` when it is used.

    A tool may load every registered pass, so loading alone must not fail.
    """

    class FailingPass(ModulePass):
        name = pass_name

        @classmethod
        def from_pass_spec(cls, spec: object) -> FailingPass:
            raise SystemExit(message)

        def apply(self, ctx: Context, op: ModuleOp) -> None:
            raise SystemExit(message)

    return FailingPass


UNIVERSE = Universe(
    all_dialects={} if xdsl_version.IS_TOO_OLD else {"memory": lambda: dialects.Memory},
    all_passes={name: partial(_load_pass, name) for name in ALL_PASSES},
)
