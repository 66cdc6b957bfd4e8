"""Binds the arrays of `params` to arguments of the entry function."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from xdsl.dialects import arith, func, memref, tensor
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    AnyFloat,
    FloatAttr,
    IntegerAttr,
    MemRefType,
    ModuleOp,
    NoneAttr,
    TensorType,
    UnitAttr,
)
from xdsl.ir import BlockArgument, Operation
from xdsl.rewriter import InsertPoint, Rewriter

from memplan.analysis.nests.views import find_view_root
from memplan.compiler import signatures
from memplan.dialects.locations import create_error_at, format_value_name, inherit_location
from memplan.dialects.memory import PARAM
from memplan.dialects.traversal import walk_ops
from memplan.dialects.values import is_tensor
from memplan.errors import MemplanError
from memplan.interfaces.behaviour import behaviour_of
from memplan.passes.functions import (
    erase_arguments,
    find_arguments_with,
    get_argument_attributes,
    set_argument_attributes,
)
from memplan.runtime.signature import Signature, ValueType
from memplan.weights import Weight


def bind_params(
    entry: func.FuncOp,
    types: Sequence[ValueType],
    params: Mapping[int, Any],
    signature: Signature,
    names: Mapping[int, str],
) -> list[Weight]:
    """Binds `params` to arguments of `entry`, and returns the weights of the array params.

    A scalar is replaced with a constant. An array remains an argument, with a static shape and the
    `memory.param` attribute.
    """
    attrs = [
        {k: v for k, v in attributes.items() if k != PARAM}
        for attributes in get_argument_attributes(entry)
    ]
    weights, scalar_positions = [], []
    for position in sorted(params):
        argument, param_type = entry.args[position], types[position]
        try:
            value = param_type.validate_value(params[position])
            if param_type.shape is None:
                _replace_with_constant(argument, value.item())
                scalar_positions.append(position)
            else:
                array = value.view(signatures.convert_type(argument.type, entry).dtype)
                weights.append(
                    Weight.from_array(names.get(position, f"argument {position}"), array)
                )
                _make_static(argument, value.shape)
                attrs[position] = {PARAM: UnitAttr()}
        except MemplanError as error:
            raise signature.create_error(f"the param for argument {position}", error) from None
    set_argument_attributes(entry, attrs)
    erase_arguments(entry, scalar_positions)
    _deduplicate_tied_weights(dict(zip(find_arguments_with(entry, PARAM), weights)))
    return weights


def _deduplicate_tied_weights(weights: Mapping[BlockArgument, Weight]) -> None:
    """Replaces the uses of equal rank-2 `weights` with one argument, so they are stored once."""
    shape_counts = Counter[tuple[int, ...]](
        weight.shape for weight in weights.values() if len(weight.shape) == 2
    )
    originals: dict[Hashable, BlockArgument] = {}
    for argument, weight in weights.items():
        if shape_counts[weight.shape] > 1 and is_tensor(argument) and argument.first_use:
            original = originals.setdefault((weight.key, argument.type), argument)
            if original is not argument:
                argument.replace_all_uses_with(original)


def reject_writes_to_constants(module: ModuleOp, entry: func.FuncOp) -> None:
    """Raises if an op writes to a param or a constant global.

    All calls share that memory, and it is read-only in a built object.
    """
    params = set(find_arguments_with(entry, PARAM))
    constants = {
        op.sym_name for op in module.ops if isinstance(op, memref.GlobalOp) and op.constant
    }
    for op in walk_ops(module):
        # Calls are skipped, since their `Behaviour` conservatively lists every operand as written.
        for root in map(
            find_view_root, () if isinstance(op, func.CallOp) else behaviour_of(op).writes
        ):
            getter = root.owner if isinstance(root.owner, memref.GetGlobalOp) else None
            if root in params or (getter and getter.name_.root_reference in constants):
                raise create_error_at(
                    op, f"cannot write to {format_value_name(root)}: it is a param or a constant"
                )


def _replace_with_constant(argument: BlockArgument, scalar: Any) -> None:
    scalar_type: Any = argument.type
    value = (
        FloatAttr(scalar, scalar_type)
        if isinstance(scalar_type, AnyFloat)
        else IntegerAttr(int(scalar), scalar_type)
    )
    _replace_argument_uses(argument, arith.ConstantOp(value))


def _make_static(argument: BlockArgument, shape: tuple[int, ...]) -> None:
    """Gives `argument` the static `shape` and the identity layout, and casts it back for users."""
    original_type = argument.type
    if isinstance(original_type, TensorType):
        static_type = TensorType(original_type.element_type, shape)
        cast = (
            tensor.CastOp(argument, original_type)
            if DYNAMIC_INDEX in original_type.get_shape()
            else None
        )
    elif isinstance(original_type, MemRefType):
        static_type = MemRefType(
            original_type.element_type, shape, NoneAttr(), original_type.memory_space
        )
        cast = memref.CastOp.get(argument, original_type) if static_type != original_type else None
    else:
        raise MemplanError(f"expected a tensor, a memref or a scalar to bind, got {original_type}")
    if cast is not None:
        _replace_argument_uses(argument, cast)
        Rewriter.replace_value_with_new_type(argument, static_type)


def _replace_argument_uses(argument: BlockArgument, op: Operation) -> None:
    """Inserts `op` at the block's start, and replaces the other uses of `argument` with it."""
    function = argument.block.parent_op()
    assert function is not None
    inherit_location(op, function)
    Rewriter.insert_op(op, InsertPoint.at_start(argument.block))
    argument.replace_uses_with_if(op.results[0], lambda use: use.operation is not op)
