"""Every use of a private name of xDSL. `tests/dialects/test_private_names.py` tests each one."""

from xdsl.context import Context
from xdsl.ir import Attribute, Operation


def set_op_class(context: Context, op_class: type[Operation]) -> None:
    """Makes `context` return `op_class` for its name. `load_op` rejects a name that it has seen."""
    context._loaded_ops[op_class.name] = op_class


def set_attribute_class(context: Context, attribute_class: type[Attribute]) -> None:
    """Makes `context` return `attribute_class` for its name, even after an unregistered use."""
    context._loaded_attrs[attribute_class.name] = attribute_class
