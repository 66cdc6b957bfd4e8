"""Prints IR as text that both xDSL and MLIR can parse.

It uses xDSL's printer, but switches to the generic form for an op whose custom form in xDSL loses
information or is rejected by either parser.
"""

from collections.abc import Callable
from io import StringIO
from typing import Any

from xdsl.dialects import affine, arith, func, memref, scf, tensor
from xdsl.dialects.builtin import (
    AnyFloat,
    DenseIntOrFPElementsAttr,
    DenseResourceAttr,
    IntegerType,
    ModuleOp,
    i1,
)
from xdsl.dialects.linalg import ops as linalg
from xdsl.ir import Attribute, Operation
from xdsl.printer import Printer

from memplan.dialects.arrays import MissingResourceKey
from memplan.dialects.portable import make_portable
from memplan.dialects.standard.linalg_named import (
    UPSTREAM_NAMED_OPS,
    has_default_maps,
    has_upstream_body,
)
from memplan.dialects.values import get_element_type


def _has_attributes(op: Operation) -> bool:
    return bool(op.attributes)


def _is_declaration_with_attributes(op: func.FuncOp) -> bool:
    dictionaries = (*(op.arg_attrs or ()), *(op.res_attrs or ()))
    return op.is_declaration and any(dictionary.data for dictionary in dictionaries)


def _has_lossy_named_form(op: Any) -> bool:
    """Returns whether xDSL's custom form of the named linalg `op` would lose its attributes,
    indexing maps or body.
    """
    if op.attributes and not op.PRINT_ATTRS_IN_FRONT:
        return True
    return not (has_default_maps(op) and has_upstream_body(op))


def _has_lossy_rearrangement_form(op: Operation) -> bool:
    """Returns whether a `linalg.transpose` or `linalg.broadcast` has attributes, or an element
    type, that xDSL's custom form does not support.
    """
    return bool(op.attributes) or not isinstance(
        get_element_type(op.operands[0]), AnyFloat | IntegerType
    )


_NEEDS_GENERIC_FORM: dict[Any, Callable[[Any], bool]] = {
    **dict.fromkeys(
        (
            *(affine.ApplyOp, affine.MinOp, arith.CmpiOp, arith.CmpfOp, memref.DimOp),
            *(tensor.EmptyOp, tensor.ReshapeOp),
        ),
        _has_attributes,
    ),
    **dict.fromkeys(
        (affine.LoadOp, affine.StoreOp), lambda op: bool(op.attributes or op.map.data.num_symbols)
    ),
    **dict.fromkeys(UPSTREAM_NAMED_OPS.values(), _has_lossy_named_form),
    **dict.fromkeys((linalg.TransposeOp, linalg.BroadcastOp), _has_lossy_rearrangement_form),
    arith.SelectOp: lambda op: op.cond.type != i1,
    func.FuncOp: _is_declaration_with_attributes,
    linalg.GenericOp: lambda op: len(op.results) > 1,
    linalg.ReduceOp: lambda op: bool(op.attributes) or len(op.operands) > 2,
    memref.AllocOp: lambda op: any(name in "operandSegmentSizes" for name in op.attributes),
    scf.ExecuteRegionOp: lambda op: bool(op.attributes) or not op.results,
}


class PortablePrinter(Printer):
    """Prints a module that `make_portable` has rewritten, choosing the form of each op."""

    _all_generic: bool | None = None

    def print_op(self, op: Operation) -> None:
        was_generic = self.print_generic_format
        if self._all_generic is None:
            self._all_generic = was_generic
        self.print_generic_format = self._all_generic or self._needs_generic_form(op)
        super().print_op(op)
        self.print_generic_format = was_generic

    def _needs_generic_form(self, op: Operation) -> bool:
        if self.print_debuginfo and isinstance(op, scf.WhileOp):
            return True  # xDSL's custom form prints the location twice
        predicate = _NEEDS_GENERIC_FORM.get(type(op))
        return predicate is not None and predicate(op)

    def print_attribute(self, attribute: Attribute) -> None:
        is_dense = isinstance(attribute, DenseIntOrFPElementsAttr)
        if is_dense and isinstance(attribute.get_element_type(), AnyFloat):
            self.print_string(_format_float_constant(attribute))
        elif isinstance(attribute, DenseResourceAttr) and isinstance(
            key := attribute.resource_handle.data, MissingResourceKey
        ):
            self.print_string("dense_resource")
            with self.in_angle_brackets():
                self.print_identifier_or_string_literal(key)
            self.print_string(" : ")
            self.print_attribute(attribute.type)
        else:
            super().print_attribute(attribute)


def _format_float_constant(constant: Any) -> str:
    """Formats a dense float `constant`, as a hexadecimal string where xDSL's text would not
    round-trip.

    xDSL prints some floats, such as infinities, as bit patterns, and parses those back as integer
    values. It also prints a mix of 0.0 and -0.0 as a splat. Both parsers read a hexadecimal string
    correctly.
    """
    text, data = str(constant), constant.data.data
    elements = text.partition(" : ")[0]
    first_element = data[: constant.get_element_type().compile_time_size]
    is_splat = data == first_element * len(constant)
    if '"' in elements or ("0x" not in elements and (is_splat or "[" in elements)):
        return text
    return f'dense<"0x{(first_element if is_splat else data).hex().upper()}"> : {constant.type}'


def to_text(module: ModuleOp, **options: bool) -> str:
    """Returns `module` as text that upstream xDSL and MLIR parse. `options` are passed to xDSL's
    `Printer`.
    """
    copy, text = module.clone(), StringIO()
    make_portable(copy)
    PortablePrinter(text, **options).print_op(copy)  # pyright: ignore[reportArgumentType]
    return text.getvalue()
