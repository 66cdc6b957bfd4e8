"""The `debug` executor: a NumPy interpreter for every level of the IR, with poisoned memory."""

from memplan.runtime.debug.interpreter import interpret

__all__ = ["interpret"]
