"""Normalizes a module that upstream xDSL parsed or built to the form that memplan's parser
produces.
"""

from contextlib import suppress

from xdsl.context import Context
from xdsl.dialects.builtin import DenseResourceAttr, ModuleOp, UnregisteredAttr, UnregisteredOp
from xdsl.ir import Attribute, Operation
from xdsl.parser import Parser
from xdsl.rewriter import Rewriter

from memplan.dialects.arrays import load_dense_resource
from memplan.dialects.locations import create_error_at
from memplan.dialects.standard import ADDED_ATTRIBUTES, ADDED_OPS, syntax
from memplan.dialects.standard.extensions import EXTENSIONS
from memplan.dialects.tm_tensor import TmTensor
from memplan.errors import MemplanError

_OP_CLASSES = ADDED_OPS | {op.name: op for op in TmTensor.operations}
_ADDED_ATTRIBUTES = {attribute_class.name: attribute_class for attribute_class in ADDED_ATTRIBUTES}


def create_normalized_copy(module: ModuleOp) -> ModuleOp:
    """Returns a normalized copy of `module`, with its resources inlined as dense attributes."""
    copy = module.clone()
    normalize_module(copy)
    for op in copy.walk():
        for key, value in op.properties.items():
            if isinstance(value, DenseResourceAttr):
                with suppress(MemplanError):  # a model without its weights can still be planned
                    op.properties[key] = load_dense_resource(value)
    return copy


def normalize_module(module: ModuleOp) -> None:
    """Converts the unregistered ops that memplan defines to its classes, and normalizes the ops
    that have an `Extension`.
    """
    for op in list(module.walk()):
        try:
            if extension := EXTENSIONS.get(type(op)):
                op.attributes.update(
                    {
                        key: _convert_unregistered_attribute(value)
                        for key, value in op.attributes.items()
                    }
                )
                extension.normalize(op)
            elif isinstance(op, UnregisteredOp) and op.op_name.data in _OP_CLASSES:
                _convert_unregistered_op(op)
        except Exception as error:  # nothing has verified the op yet
            raise create_error_at(op, f"{op.name}: {error}") from error


def _convert_unregistered_op(op: UnregisteredOp) -> None:
    cls = _OP_CLASSES[op.op_name.data]
    entries = {
        key: _convert_unregistered_attribute(value)
        for key, value in (op.attributes | op.properties).items()
    }
    del entries["op_name__"]
    properties, attributes = syntax.split_properties(cls, entries)
    new_op: Operation = cls.create(
        operands=op.operands,
        result_types=op.result_types,
        properties=properties,
        attributes=attributes,
        location=op.location,
        regions=[op.detach_region(region) for region in op.regions],
    )
    Rewriter.replace_op(op, new_op)


def _convert_unregistered_attribute(attribute: Attribute) -> Attribute:
    """Returns `attribute` as an instance of memplan's class for its name, if it is unregistered and
    there is one.
    """
    if isinstance(attribute, UnregisteredAttr) and attribute.attr_name.data in _ADDED_ATTRIBUTES:
        cls = _ADDED_ATTRIBUTES[attribute.attr_name.data]
        return cls.new(cls.parse_parameter(Parser(Context(), f"<{attribute.value.data}>")))
    return attribute
