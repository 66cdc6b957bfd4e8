"""The view of a `Context` through which memplan's parser looks up ops and types."""

from collections.abc import Sequence
from typing import Any, override

from xdsl.context import Context
from xdsl.dialects import builtin
from xdsl.dialects.builtin import UnregisteredAttr
from xdsl.ir import Attribute, Dialect, Operation, TypeAttribute
from xdsl.irdl import irdl_attr_definition

from memplan.dialects.standard.extensions import get_proxy_class


class UnsupportedOpError(Exception):
    """The context has no op of the name in `args[0]`."""


class ParserContext(Context):
    """Forwards each lookup to `context`, and adds MLIR's syntax to the ops that it returns."""

    def __init__(self, context: Context) -> None:
        super().__init__(context.allow_unregistered)
        self._context = context

    @override
    def get_optional_op(self, name: str, *, dialect_stack: Sequence[str] = ()) -> type[Operation]:
        op_class = self._context.get_optional_op(name, dialect_stack=dialect_stack)
        if op_class is None:
            raise UnsupportedOpError(name)
        return get_proxy_class(op_class)

    @override
    def get_optional_type(self, name: str) -> type[TypeAttribute] | None:
        type_class = self._context.get_optional_type(name)
        is_unregistered = type_class is not None and issubclass(type_class, UnregisteredAttr)
        return UnregisteredType if is_unregistered else type_class

    @override
    def get_optional_attr(self, name: str) -> type[Attribute] | None:
        return self._context.get_optional_attr(name)

    @override
    def get_optional_dialect(self, name: str) -> Dialect | None:
        return self._context.get_optional_dialect(name)


# xDSL 0.82 introduced this interface, and rejects a memref whose element type lacks it.
MemRefElement: Any = getattr(builtin, "MemRefElementTypeInterface", Attribute)


@irdl_attr_definition(init=False)
class UnregisteredType(UnregisteredAttr, TypeAttribute, MemRefElement):
    """A type of an unknown dialect, which may be a valid memref element in that dialect."""
