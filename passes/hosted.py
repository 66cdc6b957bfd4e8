"""Wrappers that run memplan's passes under upstream `xdsl-opt`, with its parser, verifier and
printer.
"""

from collections.abc import Generator
from contextlib import contextmanager
from functools import cache
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import DiagnosticException

from memplan.dialects.normalization import normalize_module
from memplan.dialects.portable import make_portable
from memplan.dialects.verification import verify, verify_dominance
from memplan.dialects.xdsl_version import check_xdsl_version, warn_if_untested
from memplan.errors import MemplanError
from memplan.passes import ALL_PASSES


class PassError(MemplanError, DiagnosticException, SystemExit):
    """An error that `xdsl-opt` reports as one line.

    Under `--verify-diagnostics` it prints a `DiagnosticException`. Otherwise it catches nothing,
    and an uncaught `SystemExit` prints its message without a traceback.
    """

    def __init__(self, message: str, place: str | None = None) -> None:
        super().__init__(message, place)
        self.code = self.format_diagnostic()

    def __str__(self) -> str:
        return self.format_diagnostic()


@contextmanager
def _convert_to_pass_error() -> Generator[None]:
    try:
        with check_xdsl_version():
            yield
    except MemplanError as error:
        raise PassError(error.message, error.place) from error


@cache
def create_hosted_pass(name: str) -> type[ModulePass]:
    """Returns a subclass of the pass `name` that normalizes and verifies its input, makes its
    output portable, and raises `PassError`.
    """
    pass_class: Any = ALL_PASSES[name]()

    class Hosted(pass_class):
        @classmethod
        def from_spec(cls, spec: Any) -> Any:
            with _convert_to_pass_error():
                return super().from_spec(spec)

        def apply(self, ctx: Context, op: ModuleOp) -> None:
            with _convert_to_pass_error():
                normalize_module(op)
                verify(op)
                verify_dominance(op)
                super().apply(ctx, op)
                make_portable(op)
            warn_if_untested()

    Hosted.__name__, Hosted.__doc__ = pass_class.__name__, pass_class.__doc__
    return Hosted
