"""The names of an exported program's results, for its reader and for the cache key."""

# pyright: reportMissingImports=false

from typing import Any

from torch.utils import _pytree as pytree


def get_result_names(program: Any) -> tuple[str, ...]:
    """Returns the keys of the dictionary or named tuple that `program` returns, or else `()`."""
    layout: Any = program.call_spec.out_spec
    leaves, _ = pytree.tree_flatten_with_path(layout.unflatten(range(layout.num_leaves)))
    paths = [
        [getattr(k, "key", getattr(k, "name", getattr(k, "idx", k))) for k in path]
        for path, _ in leaves
    ]
    are_all_named = all(any(isinstance(step, str) for step in path) for path in paths)
    return tuple(".".join(map(str, path)) for path in paths) if are_all_named else ()
