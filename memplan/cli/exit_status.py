"""Turns the exceptions of a command into one line of stderr and an exit status."""

import sys
from collections.abc import Callable

from memplan.errors import MemplanError

_INTERRUPTED_STATUS = 130  # 128 + SIGINT, as a shell reports it


def run_reporting_errors(command: Callable[[], object]) -> int:
    """Runs `command`, and returns the exit status."""
    try:
        _run_checking_xdsl_version(command)
    except MemplanError as error:
        diagnostic = error.format_diagnostic()
    except OSError as error:
        diagnostic = MemplanError(error.strerror or str(error), error.filename).format_diagnostic()
    except KeyboardInterrupt:
        return _INTERRUPTED_STATUS
    else:
        return 0
    print(diagnostic, file=sys.stderr)
    return 1


def _run_checking_xdsl_version(command: Callable[[], object]) -> None:
    try:
        command()
    except MemplanError, OSError:
        raise
    except Exception:
        # Imported only after a failure, since some commands do not need xDSL.
        from memplan.dialects.xdsl_version import check_xdsl_version

        with check_xdsl_version():
            raise
