"""Syntax, properties and checks that MLIR has and xDSL's op classes lack, stored outside those
classes.

xDSL dispatches on `type(op)`, so an op that it defines must remain an instance of its own class.
memplan's parser and verifier look up the `Extension` by that class.
"""

from abc import ABCMeta
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from xdsl.ir import Operation
from xdsl.irdl import IRDLOperation, OpDef, traits_def
from xdsl.irdl.declarative_assembly_format import FormatProgram
from xdsl.parser import Parser
from xdsl.utils.exceptions import VerifyException

from memplan.dialects.memo import cache_by_signature


class _Proxy(ABCMeta):
    """Forwards construction, `isinstance` and missing class attributes to `proxied_class`.

    After `register`, `Context.get_op` returns a proxy class, which must behave as xDSL's class
    does.
    """

    proxied_class: type[IRDLOperation]

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        return cls.proxied_class(*arguments, **options)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.proxied_class)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.proxied_class, name)


@dataclass
class Extension:
    """What memplan adds to `upstream_class`, one of xDSL's op classes."""

    upstream_class: type[IRDLOperation]
    definition: OpDef | None
    """MLIR's operands, results and properties. None if they are incompatible with xDSL's."""
    parse: Callable[[Any, Parser], Operation] | None = None
    """Parses the custom syntax. Its first argument is xDSL's class."""
    check: Callable[[Any], None] | None = None
    """Replaces the `verify_` method of xDSL's class."""
    complete: Callable[[Any], None] | None = None
    """Fills in the defaults that xDSL's class requires and MLIR leaves implicit."""

    @cached_property
    def extra_properties(self) -> dict[str, Any]:
        """The definitions, by name, of the properties that MLIR has and xDSL's class lacks.

        xDSL rejects an unknown property, so an op stores these as attributes. MLIR parses an
        attribute with a property's name as that property.
        """
        upstream_properties = self.upstream_class.get_irdl_definition().properties
        properties = self.definition.properties if self.definition else {}
        return {
            name: property_def
            for name, property_def in properties.items()
            if name not in upstream_properties
        }

    def normalize(self, op: Operation) -> Operation:
        """Converts `op` in place from MLIR's form to the one that xDSL's class requires, and
        returns it.
        """
        for name, property_def in self.extra_properties.items():
            if (
                value := op.properties.pop(name, property_def.default_value)
            ) != property_def.default_value:
                op.attributes[name] = value
        if self.complete:
            self.complete(op)
        return op

    @cached_property
    def _verify_signature(self) -> Callable[[Operation], None]:
        """A function that verifies an op against `definition`, except for the traits. Those depend
        on the enclosing IR, so their result cannot be cached.
        """
        without_traits = self.definition and replace(self.definition, traits=traits_def())

        def verify(op: Operation) -> None:
            if without_traits:
                without_traits.verify(op)
            for name in op.attributes.keys() & self.extra_properties.keys():
                if not self.extra_properties[name].constr.verifies(op.attributes[name]):
                    raise VerifyException(f"invalid value for {name}: {op.attributes[name]}")

        verify_cached = cache_by_signature(verify)
        # An op without operands may be a large constant, which the cache must not retain.
        return lambda op: verify_cached(op) if op.operands and not op.successors else verify(op)

    def verify(self, op: Operation) -> None:
        self._verify_signature(op)
        for trait in self.definition.traits if self.definition else ():
            trait.verify(op)
        if self.check:
            self.check(op)

    @cached_property
    def proxy_class(self) -> type[Operation]:
        """The class that a parser gets instead of xDSL's. It creates instances of xDSL's class."""
        extension, upstream_class = self, self.upstream_class
        definition = self.definition or upstream_class.get_irdl_definition()

        class ProxyOp(IRDLOperation, metaclass=_Proxy):
            """Parses MLIR's syntax, and delegates construction to `upstream_class`."""

            name, proxied_class = upstream_class.name, upstream_class

            @classmethod
            def get_irdl_definition(cls) -> OpDef:
                return definition

            @classmethod
            def create(cls, **arguments: Any) -> Any:
                return extension.normalize(upstream_class.create(**arguments))

            @classmethod
            def build(cls, **arguments: Any) -> Any:
                return upstream_class.build(**arguments)

            @classmethod
            def parse(cls, parser: Parser) -> Any:
                if extension.parse:
                    return extension.normalize(extension.parse(upstream_class, parser))
                if program:
                    return extension.normalize(program.parse(parser, cls))
                return extension.normalize(upstream_class.parse(parser))

        assembly_format = definition.assembly_format
        program = FormatProgram.from_str(assembly_format, definition) if assembly_format else None
        return ProxyOp


EXTENSIONS: dict[Any, Extension] = {}


def _get_or_create_extension(upstream_class: type[IRDLOperation]) -> Extension:
    return EXTENSIONS.setdefault(
        upstream_class, Extension(upstream_class, upstream_class.get_irdl_definition())
    )


def extend_op(
    upstream_class: type[IRDLOperation], syntax: str | None = None, **fields: Any
) -> None:
    """Extends the definition of `upstream_class` with the assembly format `syntax` and with
    `fields`.

    `fields` are written as in the body of an op class. Properties are added to xDSL's. Operands,
    results, traits and options replace xDSL's.
    """
    old = upstream_class.get_irdl_definition()
    new = OpDef.from_pyrdl(
        type(upstream_class.__name__, (IRDLOperation,), {"name": upstream_class.name, **fields})
    )
    _get_or_create_extension(upstream_class).definition = replace(
        old,
        operands=new.operands or old.operands,
        results=new.results or old.results,
        properties=old.properties | new.properties,
        accessor_names=old.accessor_names | new.accessor_names,
        options=new.options or old.options,
        traits=new.traits if "traits" in fields else old.traits,
        assembly_format=syntax or old.assembly_format,
        custom_directives=old.custom_directives | new.custom_directives,
    )


def _create_hook_decorator[FunctionT: Callable[..., Any]](
    hook_name: str,
) -> Callable[..., Callable[[FunctionT], FunctionT]]:
    """Creates a decorator factory that sets the field `hook_name` in the `Extension` of each op
    class that it is called with.
    """

    def create_decorator(*classes: type[IRDLOperation]) -> Callable[[FunctionT], FunctionT]:
        def attach(function: FunctionT) -> FunctionT:
            for upstream_class in classes:
                setattr(_get_or_create_extension(upstream_class), hook_name, function)
            return function

        return attach

    return create_decorator


register_parser, register_verifier, register_completer = map(
    _create_hook_decorator, ("parse", "check", "complete")
)


def get_proxy_class(op_class: Any) -> Any:
    """Returns the proxy class for `op_class`, or `op_class` itself if it has no extension."""
    extension = EXTENSIONS.get(op_class)
    return extension.proxy_class if extension else op_class
