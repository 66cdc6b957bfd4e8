"""Converters for control flow and resource variables. Resources are resolved by name at import."""

from dataclasses import replace
from typing import Any

from memplan.errors import MemplanError
from memplan.frontend.operators import control, movement
from memplan.frontend.operators.control import IterationResult
from memplan.frontend.operators.effects import Variable
from memplan.frontend.operators.scalars import Scalar
from memplan.frontend.operators.sizes import require_static, unify_shapes
from memplan.frontend.operators.tensors import Tensor
from memplan.frontend.tflite.converters import Node, Operand, converts, expect_types


def _read_condition(condition: Tensor) -> Scalar:
    expect_types(condition, "bool")
    return condition.item()


@converts("IF")
def _if(
    node: Node, condition: Operand, *inputs: Any, then_subgraph_index: int, else_subgraph_index: int
) -> list[Tensor]:
    branches = (
        lambda n=n: node.reader.emit_subgraph(n, inputs)
        for n in (then_subgraph_index, else_subgraph_index)
    )
    return list(control.emit_if(_read_condition(condition), *branches))


@converts("WHILE")
def _while(
    node: Node, *inputs: Any, cond_subgraph_index: int, body_subgraph_index: int
) -> list[Any]:
    """Emits a loop that carries the tensors in `inputs`. Resources pass through unchanged."""

    def merge_with_resources(tensors: Any) -> list[Any]:
        """Returns `inputs` with its tensors replaced by `tensors`, and its resources kept."""
        remaining = iter(tensors)
        return [next(remaining) if isinstance(value, Tensor) else value for value in inputs]

    def emit_condition(values: Any) -> Scalar:
        return _read_condition(node.reader.emit_subgraph(cond_subgraph_index, values)[0])

    def emit_body(_: Scalar, *tensors: Tensor) -> IterationResult:
        results = node.reader.emit_subgraph(body_subgraph_index, merge_with_resources(tensors))
        carried = [value for value in results if isinstance(value, Tensor)]
        if merge_with_resources(carried) != results:
            raise MemplanError("expected each iteration to keep the same resources")
        return IterationResult(carried, should_continue=emit_condition(results))

    tensors = [value for value in inputs if isinstance(value, Tensor)]
    return merge_with_resources(
        control.emit_while(emit_condition(inputs), None, tensors, emit_body)[0]
    )


@converts("CALL_ONCE")
def _call_once(node: Node, *, init_subgraph_index: int) -> list[Any]:
    """Evaluates the initialization subgraph at import. Its assignments become the initial state."""
    node.reader.is_initialising = True
    node.reader.emit_subgraph(init_subgraph_index, [])
    node.reader.is_initialising = False
    return []


@converts("VAR_HANDLE")
def _var_handle(_: Node, *, container: bytes | None, shared_name: bytes | None) -> Any:
    """Returns the key that identifies a resource variable."""
    return container or b"", shared_name


@converts("READ_VARIABLE")
def _read_variable(node: Node, resource: Any) -> Tensor:
    if node.reader.is_initialising:
        raise MemplanError("expected CALL_ONCE to assign only constants")
    info = node.result
    if resource not in node.reader.variables and -1 in info.signature[1:]:
        raise MemplanError(f"expected a static shape for {info.name!r}, or an earlier assignment")
    value = node.reader.get_or_create_variable(resource, info).read()
    is_static = info.has_rank and -1 not in info.signature
    return movement.reshape(value, info.shape) if is_static else value


@converts("ASSIGN_VARIABLE")
def _assign_variable(node: Node, resource: Any, value: Operand) -> list[Any]:
    """Assigns `value` to the variable `resource`, or sets its initial value within CALL_ONCE."""
    reader = node.reader
    if reader.is_initialising:
        if value.array is None or resource in reader.variables:
            raise MemplanError("expected CALL_ONCE to assign constants, before any other use")
        reader.variables[resource] = Variable(value.array)
        return []
    info = value.info
    if resource not in reader.variables:
        info = replace(
            info, shape=tuple(require_static(n, "the shape of a variable") for n in value.shape)
        )
    variable = reader.get_or_create_variable(resource, info)
    expect_types(value, variable.dtype.name)
    if not info.has_rank or -1 in info.signature:
        unify_shapes(value.shape, variable.shape, "the shapes of a variable and of its new value")
    variable.assign(movement.reshape(value, variable.shape))
    return []
