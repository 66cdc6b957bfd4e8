"""The `memplan-opt` command."""

from collections.abc import Sequence

from memplan.cli.exit_status import run_reporting_errors
from memplan.dialects.xdsl_version import check_xdsl_version, warn_if_untested


def main(argv: Sequence[str] | None = None) -> int:
    def run_tool() -> None:
        with check_xdsl_version():
            from memplan.cli.opt_tool import run_passes

            run_passes(argv)
        warn_if_untested()

    return run_reporting_errors(run_tool)
