"""Memoization keyed on `id(attribute)`. Hashing an attribute costs more than most queries do."""

from collections.abc import Callable, Hashable
from functools import wraps

from xdsl.ir import Operation

from memplan.dialects.traversal import get_operands

_MAX_ENTRIES = 4096


def cache_by_identity[Key, Result](function: Callable[[Key], Result]) -> Callable[[Key], Result]:
    """Memoizes `function` on the `id` of its one argument, which must be small and immutable, such
    as a type.
    """
    entries: dict[int, tuple[Result, Key]] = {}  # retaining the key keeps its `id` unique

    @wraps(function)
    def call_cached(key: Key) -> Result:
        if (entry := entries.get(id(key))) is None:
            entry = _store_entry(entries, id(key), (function(key), key))
        return entry[0]

    return call_cached


def cache_by_signature[Op: Operation, Result](
    function: Callable[[Op], Result],
) -> Callable[[Op], Result]:
    """Memoizes a `function` that depends only on an op's class, its small attributes, and the types
    of its operands, results and block arguments.
    """
    entries: dict[Hashable, tuple[Result, object]] = {}

    @wraps(function)
    def call_cached(op: Op) -> Result:
        types = [value.type for value in (*op.results, *get_operands(op))]
        counts = [len(op.results), len(types)]
        for region in op.regions:
            for block in region.blocks:
                types += [argument.type for argument in block.args]
                counts.append(len(types))
            counts.append(-1)
        attributes = *types, *op.properties.values(), *op.attributes.values()
        key = type(op), *counts, *op.properties, None, *op.attributes, *map(id, attributes)
        if (entry := entries.get(key)) is None:
            entry = _store_entry(entries, key, (function(op), attributes))
        return entry[0]

    return call_cached


def _store_entry[Key, Result](entries: dict[Key, Result], key: Key, entry: Result) -> Result:
    """Adds `entry` to `entries` and returns the stored entry. Clears a full cache first."""
    if len(entries) >= _MAX_ENTRIES:
        entries.clear()
    return entries.setdefault(key, entry)
