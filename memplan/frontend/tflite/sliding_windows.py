"""Finds variables that act as sliding windows: read, appended to, sliced and assigned back."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from memplan.frontend.tflite.file import OperatorInfo, Subgraph


@dataclass(frozen=True)
class SlidingWindow:
    """A CONCATENATION that appends to the variable `resource` along `axis`.

    Its whole result can serve as the variable's storage.
    """

    resource: int
    axis: int
    absorbed_operators: tuple[int, ...]
    """The indices of the operators that read the old rows and that store the new ones."""


def find_sliding_windows(subgraphs: Sequence[Subgraph]) -> dict[int, SlidingWindow]:
    """Returns the sliding windows of the main graph, by the index of their CONCATENATION."""
    graph, windows = subgraphs[0], {}
    producers = {
        tensor: index
        for index, operator in enumerate(graph.operators)
        for tensor in operator.outputs
    }
    use_counts = Counter(
        [*graph.outputs, *(tensor for operator in graph.operators for tensor in operator.inputs)]
    )
    init_subgraphs = {operator.options.get("init_subgraph_index") for operator in graph.operators}
    resource_names = [
        operator.options.get("shared_name")
        for subgraph_index, subgraph in enumerate(subgraphs)
        for operator in subgraph.operators
        if operator.name == "VAR_HANDLE" and subgraph_index not in init_subgraphs
    ]

    def trace_producers(tensor: int, *names: str) -> list[int]:
        """Returns the operator indices from `tensor` back through RESHAPEs to an operator in
        `names`.

        Returns an empty list if there is no such path, or if a tensor on it has another use.
        """
        path: list[int] = []
        while use_counts[tensor] == 1 and tensor in producers and producers[tensor] not in path:
            path.append(producers[tensor])
            producer = graph.operators[path[-1]]
            if producer.name != "RESHAPE" or not producer.inputs:
                return path if producer.name in names and producer.inputs else []
            tensor = producer.inputs[0]
        return []

    for position, assign in enumerate(graph.operators):
        if assign.name != "ASSIGN_VARIABLE" or len(assign.inputs) != 2:
            continue
        resource, store_path = (
            assign.inputs[0],
            trace_producers(assign.inputs[1], "SLICE", "STRIDED_SLICE"),
        )
        concat_index = (
            producers.get(graph.operators[store_path[-1]].inputs[0]) if store_path else None
        )
        concat = None if concat_index is None else graph.operators[concat_index]
        if not concat or concat.name != "CONCATENATION" or len(concat.inputs) != 2:
            continue
        read_path = trace_producers(concat.inputs[0], "READ_VARIABLE")
        is_only_user = (
            read_path
            and graph.operators[read_path[-1]].inputs == (resource,)
            and use_counts[resource] == 2
            and resource in producers
            and resource_names.count(
                graph.operators[producers[resource]].options.get("shared_name")
            )
            == 1
        )
        if (
            is_only_user
            and (axis := _find_window_axis(graph, concat, graph.operators[store_path[-1]]))
            is not None
        ):
            windows[concat_index] = SlidingWindow(
                resource, axis, (*read_path, *store_path, position)
            )
    return windows


def _find_window_axis(graph: Subgraph, concat: OperatorInfo, slice_op: OperatorInfo) -> int | None:
    """Returns the axis of `concat` if `slice_op` keeps its last rows in the old shape, or else
    None.
    """
    old_shape, concat_shape, sliced_shape = (
        graph.tensors[n].shape for n in (concat.inputs[0], slice_op.inputs[0], slice_op.outputs[0])
    )
    begin, *other_operands = [graph.tensors[n].data for n in slice_op.inputs[1:]] or [None]
    axis, options = concat.options.get("axis", 0), dict(slice_op.options)
    is_simple_slice = (
        old_shape == sliced_shape
        and 0 not in old_shape
        and all(operand is not None for operand in other_operands)
        and -len(old_shape) <= axis < len(old_shape) == len(concat_shape)
        and not concat.options.get("fused_activation_function")
        and not any(
            value for key, value in options.items() if key not in ("begin_mask", "end_mask")
        )
        and (
            slice_op.name == "SLICE"
            or (
                len(other_operands) == 2
                and other_operands[1] is not None
                and (other_operands[1] == 1).all()
            )
        )
    )
    if not is_simple_slice or begin is None or begin.shape != (len(old_shape),):
        return None
    axis %= len(old_shape)
    if any(
        graph.tensors[n].signature[axis : axis + 1] == (-1,)
        for n in (*concat.inputs, *slice_op.outputs)
    ):
        return None  # the stored size is a placeholder
    keeps_last_rows = (
        begin[axis] in (concat_shape[axis] - old_shape[axis], -old_shape[axis])
        and concat_shape[axis] > old_shape[axis]
    )
    return axis if keeps_last_rows and not options.get("begin_mask", 0) >> axis & 1 else None
