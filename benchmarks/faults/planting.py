"""Injects a fault into a loaded pass, and classifies its effect on a program."""

import inspect
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from importlib import import_module
from types import CodeType, FunctionType

import numpy as np

import memplan
from memplan.dialects.verification import verify, verify_dominance
from memplan.frontend.mlir import create_context
from memplan.passes import KillAfterLastUse, LowerAllocTensor, StaticPlanMemory, VerifyMemoryPlan
from memplan.runtime.debug import interpret

_CONTEXT = create_context()


@dataclass(frozen=True)
class Fault:
    """A replacement of the text `old` by `new` in the source of `memplan.<module>`.

    `witness` names a program in `PROGRAMS` that the fault miscompiles.
    """

    name: str
    module: str
    old: str
    new: str
    witness: str

    def inject(self):
        """Returns a context manager within which the fault is active."""
        source = inspect.getsource(import_module(f"memplan.{self.module}"))
        if (count := source.count(self.old)) != 1:
            raise LookupError(
                f"'{self.name}' is out of date: expected 1 match in {self.module}, got {count}"
            )
        return patch_module(self.module, source.replace(self.old, self.new))


@contextmanager
def patch_module(name, source):
    """Temporarily replaces the code of the functions of `memplan.<name>` with that in `source`.

    The function objects are patched in place, so modules that imported them are affected too.
    """
    module = import_module(f"memplan.{name}")
    codes = {
        code.co_qualname: code
        for code in _walk_code_objects(compile(source, module.__file__, "exec"))
    }
    originals = {
        function: function.__code__
        for function in _walk_functions(module)
        if function.__code__.co_filename == module.__file__
    }
    try:
        for function, code in originals.items():
            function.__code__ = codes[code.co_qualname]
        yield
    finally:
        for function, code in originals.items():
            function.__code__ = code


def _walk_code_objects(code):
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield inner
            yield from _walk_code_objects(inner)


def _walk_functions(namespace):
    """Yields the unwrapped functions of the module or class `namespace`, and of its classes."""
    for member in vars(namespace).values():
        if isinstance(member, type) and member.__module__ == namespace.__name__:
            yield from _walk_functions(member)
        for wrapped in "fget", "func", "__func__", "__wrapped__":
            member = getattr(member, wrapped, member)
        if isinstance(member, FunctionType):
            yield member


class Outcome(Enum):
    """The effect of a fault on one program, and whether the static checks reject the result."""

    HARMLESS = "the result is right, and is accepted"
    REFUSED = "the result is right on the inputs tried, but is refused"
    STOPPED = "the pass itself fails"
    CAUGHT = "the result is wrong, and is refused"
    MISSED = "the result is wrong, and is accepted"


class Trial:
    """Runs the pass `step` on `program`, and interprets the output to detect a miscompile."""

    def __init__(self, step, program, module=None):
        self.step, self.calls, self.tolerance = step, program.calls, program.tolerance or 1e-4
        self.module = module or memplan.parse(program.text)
        self.validation_error = None

    @cached_property
    def expected(self):
        """The results and final arguments of each call of the original module."""
        return [_interpret_call(self.module, call) for call in self.calls]

    def run_pass(self, fault):
        """Returns the module after the pass runs in the context `fault`, or None if the pass
        crashes.

        Sets `validation_error` to the error with which a static check rejects the result, if any.
        """
        module, self.validation_error = self.module.clone(), None
        is_planning_pass = isinstance(self.step, StaticPlanMemory)
        try:
            with fault:
                self.step.apply(_CONTEXT, module)
                for step in (LowerAllocTensor(), KillAfterLastUse()) if is_planning_pass else ():
                    step.apply(_CONTEXT, module)
        except Exception as error:
            if not isinstance(error, memplan.MemplanError) or "failed validation" not in str(error):
                return None
            self.validation_error = error
        if is_planning_pass and not self.validation_error:
            try:
                VerifyMemoryPlan().apply(_CONTEXT, module)
            except memplan.MemplanError as error:
                self.validation_error = error
        return module

    def is_wrong(self, module):
        """Returns whether `module` is invalid, fails to run, or computes different results."""
        expected = self.expected
        try:
            verify(module)
            verify_dominance(module)
            results = [_interpret_call(module, call) for call in self.calls]
        except Exception:
            return True
        return not all(
            actual.shape == reference.shape and self._is_close(actual, reference)
            for pair in zip(results, expected)
            for actual, reference in zip(*pair, strict=True)
        )

    def _is_close(self, actual, reference):
        scale = np.abs(reference[np.isfinite(reference)].astype(float)).max(initial=1)
        return np.allclose(
            actual, reference, self.tolerance, scale * self.tolerance, equal_nan=True
        )

    def classify_fault(self, fault):
        """Runs the pass in the context `fault`, and returns the `Outcome`."""
        if (module := self.run_pass(fault)) is None:
            return Outcome.STOPPED
        if self.is_wrong(module):
            return Outcome.CAUGHT if self.validation_error else Outcome.MISSED
        return Outcome.REFUSED if self.validation_error else Outcome.HARMLESS


def _interpret_call(module, call):
    """Interprets `module` on copies of the arrays in `call`. Returns its results and the copies."""
    arguments = [argument.copy() for argument in call]
    return [np.asarray(value) for value in (*interpret(module, "main", arguments), *arguments)]
