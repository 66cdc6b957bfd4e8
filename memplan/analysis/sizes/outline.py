"""Outlines shape functions, which compute sizes from another function's arguments."""

from collections.abc import Sequence

from xdsl.builder import Builder
from xdsl.dialects import func
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.rewriter import InsertPoint

from memplan.analysis.sizes.inference import Sizes, find_leading_assertions
from memplan.analysis.sizes.integers import is_scalar_op
from memplan.analysis.sizes.materialize import INDEX, SizeWriter
from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.locations import inherit_location

RESULT = "memory.result"
"""The attribute on an output argument that holds the index of the result it replaced."""
RESULT_SHAPES = "memory.result_shapes"
"""The attribute on a function that names the shape function of its output arguments."""

_SIZE_OPS = ("tensor.dim", "memref.dim", "affine.apply", "affine.min", "affine.max")


def get_input_arguments(function: func.FuncOp) -> list[SSAValue]:
    """Returns the arguments of `function` that precede its output arguments."""
    output_indices = (i for i, entry in enumerate(function.arg_attrs or ()) if RESULT in entry.data)
    return list(function.args[: next(output_indices, None)])


def outline_sizes(
    function: func.FuncOp, values: Sequence[SSAValue], name: str
) -> func.FuncOp | None:
    """Returns a function that computes the index `values` from the inputs of `function`.

    Returns None if a value depends on data.
    """
    sizes = Sizes()
    result_sizes = [sizes.infer_value(value) for value in values]
    if not all(map(sizes.is_argument_derived, result_sizes)):
        return None
    return build_size_function(function, sizes, result_sizes, name)


def build_size_function(
    function: func.FuncOp, sizes: Sizes, result_sizes: Sequence[Size], name: str
) -> func.FuncOp:
    """Returns a private function `name` that computes `result_sizes` from `function`'s inputs.

    It repeats the leading assertions of `function`, because the sizes may depend on them.
    """
    inputs = get_input_arguments(function)
    block = Block(arg_types=[argument.type for argument in inputs])
    value_map: dict[SSAValue, SSAValue] = dict(zip(inputs, block.args))
    block.add_ops([op.clone(value_map) for op in _collect_assertion_ops(function, inputs)])
    writer = SizeWriter(sizes.algebra, Builder(InsertPoint.at_end(block)), value_map.__getitem__)
    block.add_op(func.ReturnOp(*[writer.write(size) for size in result_sizes]))
    signature = (block.arg_types, [INDEX] * len(result_sizes))
    outlined = func.FuncOp(name, signature, Region(block), visibility="private")
    inherit_location(outlined, function)
    return outlined


def _collect_assertion_ops(function: func.FuncOp, inputs: Sequence[SSAValue]) -> list[Operation]:
    """Returns the leading assertions that read no data, and the ops that they depend on."""
    assertions = set(find_leading_assertions(function))
    available = set(inputs)
    candidates: list[Operation] = []
    for op in function.body.blocks[0].ops:
        is_clonable = op in assertions or op.name in _SIZE_OPS or is_scalar_op(op)
        if is_clonable and available.issuperset(op.operands):
            candidates.append(op)
            available.update(op.results)
    needed: set[Operation | Block] = set(assertions)
    for op in reversed(candidates):
        if op in needed:
            needed.update(operand.owner for operand in op.operands)
    return [op for op in candidates if op in needed]
