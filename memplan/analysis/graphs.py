"""Reachability and strongly connected components in any graph."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from math import inf


def walk_reachable[Node: Hashable](
    roots: Iterable[Node], get_neighbors: Callable[[Node], Iterable[Node]]
) -> Iterator[Node]:
    """Yields `roots` and every node reachable from them, once each, in breadth-first order."""
    queue = list(dict.fromkeys(roots))
    seen = set(queue)
    for node in queue:
        yield node
        for neighbor in get_neighbors(node):
            if neighbor not in seen:
                seen.add(neighbor)
                queue.append(neighbor)


def find_strong_components[Node: Hashable](
    roots: Iterable[Node], get_neighbors: Callable[[Node], Iterable[Node]]
) -> Iterator[list[Node]]:
    """Yields the strongly connected components reachable from `roots`, by Tarjan's algorithm.

    Each component is yielded after all the components that it reaches.
    """
    low_link: dict[Node, float] = {}
    stack: list[Node] = []
    for root in roots:
        path = [] if root in low_link else [(root, 0, iter(get_neighbors(root)))]
        while path:
            node, depth, neighbors = path[-1]
            if node not in low_link:
                low_link[node] = depth
                stack.append(node)
            if (
                unvisited := next(
                    (neighbor for neighbor in neighbors if neighbor not in low_link), None
                )
            ) is not None:
                path.append((unvisited, len(stack), iter(get_neighbors(unvisited))))
                continue
            path.pop()
            low_link[node] = min([depth, *(low_link[neighbor] for neighbor in get_neighbors(node))])
            if low_link[node] == depth:
                component, stack[depth:] = stack[depth:], []
                low_link.update(dict.fromkeys(component, inf))
                yield component
