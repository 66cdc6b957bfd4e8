"""Records the user's hooks, whose code the compile cache cannot hash. It imports no xDSL.

The cache key contains the `registrations` that could apply, and a build that changes `call_count`
is not stored. So an entry never depends on a hook's body, and other hooks leave the cache usable.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

registrations: set[tuple[str, str]] = set()
"""Pairs of a `describe` function's name and the name of an op, an element type or a layout."""
call_count = 0


def track_usage[**Parameters, Result](
    describe: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Wraps a function that returns a decorator for a hook, or that registers and returns None."""

    @wraps(describe)
    def call_describe(*args: Any, **kwargs: Any) -> Any:
        register: Any = describe(*args, **kwargs)
        subjects = {
            (describe.__name__, subject if isinstance(subject, str) else subject.name)
            for subject in (*args, *kwargs.values())
        }

        def register_hook(hook: Callable[..., Any]) -> Callable[..., Any]:
            registrations.update(subjects)
            register(_count_calls(hook))
            return hook

        if register is None:
            return registrations.update(subjects)
        return register_hook

    return call_describe


def _count_calls(hook: Callable[..., Any]) -> Callable[..., Any]:
    def call_hook(*args: Any) -> Any:
        global call_count
        call_count += 1
        return hook(*args)

    return call_hook
