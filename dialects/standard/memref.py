"""The memref ops that xDSL lacks, cannot parse, or verifies incorrectly."""

from typing import Any, Self

from xdsl.dialects import memref
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    I32,
    I64,
    BoolAttr,
    DenseIntOrFPElementsAttr,
    DenseResourceAttr,
    IndexType,
    IntegerAttr,
    MemRefType,
    StringAttr,
    TensorType,
    UnitAttr,
    i64,
)
from xdsl.ir import Attribute, Operation
from xdsl.irdl import (
    IRDLOperation,
    ParsePropInAttrDict,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.traits import MemoryAllocEffect, MemoryFreeEffect, MemoryReadEffect
from xdsl.utils.exceptions import VerifyException

from memplan.dialects.standard import shapes, syntax
from memplan.dialects.standard.dense_syntax import parse_resource_reference
from memplan.dialects.standard.extensions import (
    extend_op,
    register_completer,
    register_parser,
    register_verifier,
)
from memplan.dialects.standard.memref_views import ANY_MEMREF, ReshapeOp, TransposeOp

ATOMIC_KINDS = (
    *("addf", "addi", "andi", "assign", "maximumf", "maxnumf", "maxs", "maxu"),
    *("minimumf", "minnumf", "mins", "minu", "mulf", "muli", "ori", "xori"),
)


@register_verifier(memref.LoadOp, memref.StoreOp)
def _verify_indices(op: Any) -> None:
    shapes.expect_count("indices", len(op.indices), op.memref.type.get_num_dims())


def _verify_alignment(op: Operation) -> None:
    alignment = op.properties.get("alignment")
    if isinstance(alignment, IntegerAttr) and max(alignment.value.data, 0).bit_count() != 1:
        raise VerifyException(f"the alignment {alignment.value.data} is not a power of two")


@register_verifier(memref.AllocOp)
def _verify_alloc(op: memref.AllocOp) -> None:
    dynamic_count = op.memref.type.get_shape().count(DYNAMIC_INDEX)
    shapes.expect_count("dynamic sizes", len(op.dynamic_sizes), dynamic_count)
    _verify_alignment(op)


extend_op(memref.LoadOp, alignment=opt_prop_def(IntegerAttr[I64]), invariant=opt_prop_def(BoolAttr))
extend_op(memref.StoreOp, alignment=opt_prop_def(IntegerAttr[I64]))


@register_parser(memref.AtomicRMWOp)
def _parse_atomic_rmw(cls: type[memref.AtomicRMWOp], parser: Parser) -> Operation:
    position = parser.pos
    kind = ATOMIC_KINDS.index(parser.parse_keyword_in(ATOMIC_KINDS))
    value = parser.parse_unresolved_operand()
    parser.parse_punctuation(",")
    target, indices = syntax.parse_access(parser)
    attributes = parser.parse_optional_attr_dict()
    parser.parse_punctuation(":")
    signature = parser.parse_function_type()
    return cls.build(
        operands=[
            *parser.resolve_operands([value, target], signature.inputs.data, position),
            indices,
        ],
        result_types=signature.outputs.data,
        properties={"kind": IntegerAttr(kind, i64)},
        attributes=attributes,
    )


extend_op(
    memref.CopyOp,
    "$source `,` $destination attr-dict `:` type($source) `to` type($destination)",
    source=operand_def(ANY_MEMREF),
    destination=operand_def(ANY_MEMREF),
)


@register_verifier(memref.CopyOp)
def _verify_copy(op: memref.CopyOp) -> None:
    shapes.expect_compatible(op.source.type, op.destination.type)


extend_op(memref.DimOp, "attr-dict $source `,` $index `:` type($source)")


extend_op(memref.RankOp, "$source attr-dict `:` type($source)", source=operand_def(ANY_MEMREF))


extend_op(
    memref.ExtractAlignedPointerAsIndexOp,
    "$source `:` type($source) `->` type($aligned_pointer) attr-dict",
    source=operand_def(ANY_MEMREF),
)


# A global without an initial value is a declaration. A unit value means uninitialized.
extend_op(
    memref.GlobalOp,
    initial_value=opt_prop_def(UnitAttr | DenseIntOrFPElementsAttr | DenseResourceAttr),
)


@register_completer(memref.GlobalOp)
def _complete_global(op: memref.GlobalOp) -> None:
    op.properties.setdefault("sym_visibility", StringAttr("public"))


@register_verifier(memref.GlobalOp)
def _verify_global(op: memref.GlobalOp) -> None:
    _verify_alignment(op)
    if DYNAMIC_INDEX in op.type.get_shape():
        raise VerifyException(f"a global must have a static shape, not {op.type}")
    value = op.properties.get("initial_value")
    if isinstance(value, DenseIntOrFPElementsAttr | DenseResourceAttr):
        shapes.expect_compatible(value.type, op.type)


@register_parser(memref.GlobalOp)
def _parse_global(cls: type[memref.GlobalOp], parser: Parser) -> Operation:
    entries: dict[str, Attribute] = {}
    if (visibility := parser.parse_optional_str_literal()) is not None:
        entries["sym_visibility"] = StringAttr(visibility)
    if parser.parse_optional_keyword("constant"):
        entries["constant"] = UnitAttr()
    entries["sym_name"] = parser.parse_symbol_name()
    parser.parse_punctuation(":")
    if not isinstance(declared := parser.parse_type(), MemRefType):
        parser.raise_error(f"expected a memref type, but got {declared}")
    entries["type"] = declared
    if parser.parse_optional_punctuation("="):
        entries["initial_value"] = _parse_initial_value(parser, declared)
    entries |= parser.parse_optional_attr_dict()
    properties, attributes = syntax.split_properties(cls, entries)
    return cls.create(properties=properties, attributes=attributes)


def _parse_initial_value(parser: Parser, declared: MemRefType[Any]) -> Attribute:
    kind = parser.parse_keyword_in(("uninitialized", "dense", "dense_resource"))
    tensor_type = TensorType(declared.element_type, declared.get_shape())
    if kind == "uninitialized":
        return UnitAttr()
    if kind == "dense":
        return parser.parse_dense_int_or_fp_elements_attr(tensor_type)
    return parse_resource_reference(parser, tensor_type)


extend_op(memref.AllocaScopeReturnOp, "attr-dict ($ops^ `:` type($ops))?")


@irdl_op_definition
class ReallocOp(IRDLOperation):
    """Frees a 1-D memref, and returns one of another length that starts with the same elements."""

    name = "memref.realloc"

    source = operand_def(MemRefType)
    dynamic_size = opt_operand_def(IndexType)
    result = result_def(MemRefType)

    alignment = opt_prop_def(IntegerAttr[I64])

    traits = traits_def(MemoryReadEffect(), MemoryFreeEffect(), MemoryAllocEffect())
    irdl_options = (ParsePropInAttrDict(),)

    assembly_format = (
        "$source (`(` $dynamic_size^ `)`)? attr-dict `:` type($source) `to` type($result)"
    )

    def verify_(self) -> None:
        shapes.expect_same_element_type(self.source.type, self.result.type)
        shape = self.result.type.get_shape()
        shapes.expect_count("dimensions", len(shape), 1)
        shapes.expect_count("dynamic sizes", len(self.operands) - 1, shape.count(DYNAMIC_INDEX))
        _verify_alignment(self)


@irdl_op_definition
class PrefetchOp(IRDLOperation):
    """Hints that an element will be accessed soon."""

    name = "memref.prefetch"

    memref = operand_def(MemRefType)
    indices = var_operand_def(IndexType)

    isWrite = prop_def(BoolAttr)
    localityHint = prop_def(IntegerAttr[I32])
    isDataCache = prop_def(BoolAttr)

    def verify_(self) -> None:
        _verify_indices(self)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        target, indices = syntax.parse_access(parser)
        parser.parse_punctuation(",")
        is_write = parser.parse_keyword_in(("read", "write")) == "write"
        parser.parse_punctuation(",")
        parser.parse_keyword("locality")
        with parser.in_angle_brackets():
            locality = IntegerAttr(parser.parse_integer(), 32)
        parser.parse_punctuation(",")
        is_data_cache = parser.parse_keyword_in(("data", "instr")) == "data"
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        return cls.build(
            operands=[parser.resolve_operand(target, parser.parse_type()), indices],
            properties={
                "isWrite": BoolAttr.from_bool(is_write),
                "localityHint": locality,
                "isDataCache": BoolAttr.from_bool(is_data_cache),
            },
            attributes=attributes,
        )


OPS = (ReallocOp, PrefetchOp, ReshapeOp, TransposeOp)

# xDSL's classes, for passes that import them from here.
CopyOp = memref.CopyOp
DimOp = memref.DimOp
GlobalOp = memref.GlobalOp
LoadOp = memref.LoadOp
StoreOp = memref.StoreOp
SubviewOp = memref.SubviewOp
