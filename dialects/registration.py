"""Registration of memplan's dialects, and of the standard ops and syntax that xDSL lacks."""

from xdsl.context import Context
from xdsl.dialects import get_all_dialects

from memplan.dialects import standard
from memplan.dialects.memory import Memory
from memplan.dialects.standard.extensions import EXTENSIONS
from memplan.dialects.tm_tensor import TmTensor
from memplan.dialects.xdsl_internals import set_attribute_class, set_op_class


def register(context: Context) -> None:
    """Adds our dialects and the standard ones to `context`, and lets xDSL's `Parser` read MLIR's
    syntax with it. Each op that xDSL defines is still parsed into an instance of xDSL's class.

    Call it after loading your own dialects. An op that you defined under a standard name is kept.
    """
    load_definitions(context)
    for op_class in list(context.loaded_ops):
        if extension := EXTENSIONS.get(op_class):
            set_op_class(context, extension.proxy_class)


def load_definitions(context: Context) -> None:
    """Loads our dialects and the standard ones, with the ops and attributes that xDSL lacks.

    This is all that `ModuleParser` needs, since it adds MLIR's syntax itself.
    """
    upstream_dialects = get_all_dialects()
    factories = {name: upstream_dialects[name] for name in standard.DIALECTS}
    factories |= {Memory.name: lambda: Memory, TmTensor.name: lambda: TmTensor}
    for name, factory in factories.items():
        if name not in context.registered_dialect_names:
            context.register_dialect(name, factory)
        context.get_dialect(name)
    # The placeholder for an unregistered name has another `name`, so it counts as undefined.
    op_names = {op_class.name for op_class in context.loaded_ops}
    attribute_names = {attribute_class.name for attribute_class in context.loaded_attrs}
    for op_class in standard.ADDED_OPS.values():
        if op_class.name not in op_names:
            set_op_class(context, op_class)
    for attribute_class in standard.ADDED_ATTRIBUTES:
        if attribute_class.name not in attribute_names:
            set_attribute_class(context, attribute_class)
