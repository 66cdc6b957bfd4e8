"""The arith ops and flags that xDSL lacks."""

from collections.abc import Sequence
from typing import ClassVar

from xdsl.dialects import arith
from xdsl.dialects.builtin import (
    AnyFloat,
    IndexType,
    IntegerAttr,
    IntegerType,
    TensorType,
    UnitAttr,
    VectorType,
    container_of,
    i1,
    i32,
    i64,
)
from xdsl.dialects.math import FloatingPointLikeUnaryMathOperation
from xdsl.ir import Attribute, Operation
from xdsl.irdl import (
    AnyAttr,
    AttrConstraint,
    IRDLOperation,
    VarConstraint,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    result_def,
    traits_def,
)
from xdsl.irdl.declarative_assembly_format import (
    AttributeVariable,
    CustomDirective,
    ParsingState,
    PrintingState,
    TypeDirective,
    irdl_custom_directive,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException
from xdsl.utils.type import get_element_type_or_self

from memplan.dialects.standard.extensions import extend_op, register_verifier

ROUNDING_MODES = ("to_nearest_even", "downward", "upward", "toward_zero", "to_nearest_away")

FASTMATH = "(`fastmath` `` $fastmath^)?"
ROUNDING = "custom<RoundingMode>($roundingmode)"


class _ParseOnlyDirective(CustomDirective):
    """A custom directive that is never printed, because xDSL's own classes print these ops."""

    def print(self, printer: Printer, state: PrintingState, op: IRDLOperation) -> None:
        raise NotImplementedError


def _create_keyword_directive(
    name: str, keywords: Sequence[str], integer_type: IntegerType
) -> type[CustomDirective]:
    """Creates a directive called `name` that parses an optional keyword, and stores its index in
    `keywords` as an attribute of `integer_type`.
    """

    class Keyword(_ParseOnlyDirective):
        number: AttributeVariable

        def parse(self, parser: Parser, state: ParsingState) -> None:
            if keyword := parser.parse_optional_keyword_in(keywords):
                self.number.set(state, IntegerAttr(keywords.index(keyword), integer_type))

    Keyword.__name__ = name
    return irdl_custom_directive(Keyword)


RoundingMode = _create_keyword_directive("RoundingMode", ROUNDING_MODES, i32)


def add_rounding_mode(op: type[IRDLOperation], operands: str = "$lhs `,` $rhs") -> None:
    """Extends the class `op` with an optional rounding mode. `operands` is the assembly format of
    its operands.
    """
    extend_op(
        op,
        f"{operands} {ROUNDING} {FASTMATH} attr-dict `:` type($result)",
        roundingmode=opt_prop_def(IntegerAttr),
        custom_directives=(RoundingMode,),
    )


for _op in arith.AddfOp, arith.SubfOp, arith.MulfOp, arith.DivfOp:
    add_rounding_mode(_op)

for _op in arith.DivSIOp, arith.DivUIOp, arith.ShRSIOp, arith.ShRUIOp:
    extend_op(
        _op,
        "$lhs `,` $rhs (`exact` $isExact^)? attr-dict `:` type($result)",
        isExact=opt_prop_def(UnitAttr),
    )


def with_element_type(type_: Attribute, element_type: Attribute) -> Attribute:
    """Returns the tensor or vector `type_` with `element_type`. For a scalar type, returns
    `element_type`.
    """
    if isinstance(type_, TensorType):
        return TensorType(element_type, type_.shape, type_.encoding)
    if isinstance(type_, VectorType):
        return VectorType(element_type, type_.shape, type_.scalable_dims)
    return element_type


def _verify_same_shape(op: Operation) -> None:
    source, target = op.operand_types[0], op.result_types[0]
    if with_element_type(source, i1) != with_element_type(target, i1):
        raise VerifyException(f"{source} and {target} have different shapes")


@irdl_custom_directive
class Compared(_ParseOnlyDirective):
    """Parses the operand type of a comparison, and infers the result type from it."""

    operand: TypeDirective
    result: TypeDirective

    def parse(self, parser: Parser, state: ParsingState) -> None:
        self.operand.set(state, [compared := parser.parse_type()])
        self.result.set(state, [with_element_type(compared, i1)])


@irdl_custom_directive
class Selected(_ParseOnlyDirective):
    """Parses the types of `arith.select`: the condition's, unless it is `i1`, and then the
    result's.
    """

    condition: TypeDirective
    result: TypeDirective

    def parse(self, parser: Parser, state: ParsingState) -> None:
        *condition, result = parser.parse_comma_separated_list(
            Parser.Delimiter.NONE, parser.parse_type
        )
        self.condition.set(state, condition or [i1])
        self.result.set(state, [result])


_SELECTED = VarConstraint("T", AnyAttr())
extend_op(
    arith.SelectOp,
    "$cond `,` $lhs `,` $rhs attr-dict `:` custom<Selected>(type($cond), type($result))",
    cond=operand_def(arith.boolLike),
    lhs=operand_def(_SELECTED),
    rhs=operand_def(_SELECTED),
    result=result_def(_SELECTED),
    custom_directives=(Selected,),
)


@register_verifier(arith.SelectOp)
def _verify_select(op: arith.SelectOp) -> None:
    if op.cond.type != i1:
        _verify_same_shape(op)


def _extend_comparison(op: type[IRDLOperation], predicates: Sequence[str], flags: str = "") -> None:
    """Gives the comparison class `op` MLIR's syntax. xDSL's has no attribute dictionary."""
    register_verifier(op)(op.verify_)
    extend_op(
        op,
        f"custom<Predicate>($predicate) `,` $lhs `,` $rhs {flags} "
        "attr-dict `:` custom<Compared>(type($lhs), type($result))",
        custom_directives=(_create_keyword_directive("Predicate", predicates, i64), Compared),
    )


_extend_comparison(arith.CmpiOp, arith.CMPI_COMPARISON_OPERATIONS)
_extend_comparison(arith.CmpfOp, arith.CMPF_COMPARISON_OPERATIONS, FASTMATH)


@irdl_op_definition
class RemfOp(arith.FloatingPointLikeBinaryOperation):
    """The floating-point remainder."""

    name = "arith.remf"

    traits = traits_def(Pure())


@irdl_op_definition
class FlushDenormalsOp(FloatingPointLikeUnaryMathOperation):
    """Replaces a subnormal float with zero."""

    name = "arith.flush_denormals"

    traits = traits_def(Pure())


@irdl_op_definition
class SubUIExtendedOp(IRDLOperation):
    """Subtracts unsigned integers, and also returns the borrow bit."""

    name = "arith.subui_extended"

    T: ClassVar = VarConstraint("T", arith.signlessIntegerLike)

    lhs = operand_def(T)
    rhs = operand_def(T)
    difference = result_def(T)
    borrow = result_def(arith.boolLike)

    traits = traits_def(Pure())

    assembly_format = "$lhs `,` $rhs attr-dict `:` type($difference) `,` type($borrow)"


def _verify_cast(op: Operation) -> None:
    """Checks that a cast keeps the shape, and changes the element type as its name requires."""
    _verify_same_shape(op)
    source, target = (get_element_type_or_self(v.type) for v in (op.operands[0], op.results[0]))
    if "index" in op.name:
        if isinstance(source, IndexType) == isinstance(target, IndexType):
            raise VerifyException("exactly one of the operand and the result must be an index")
    elif expected := {"ext": "wider", "tru": "narrower"}.get(op.name.removeprefix("arith.")[:3]):
        assert isinstance(source, IntegerType | AnyFloat) and isinstance(
            target, IntegerType | AnyFloat
        )
        growth = target.bitwidth - source.bitwidth
        if growth == 0 or (growth > 0) != (expected == "wider"):
            raise VerifyException(f"the result type {target} must be {expected} than {source}")


def _format_cast_syntax(*flags: str) -> str:
    return f"$input {' '.join(flags)} attr-dict `:` type($input) `to` type($result)"


def _extend_cast(
    op: type[IRDLOperation], source: AttrConstraint, target: AttrConstraint, *flags: str
) -> None:
    """Extends the cast class `op` to shaped types, with the constraints `source` and `target`.
    `flags` names its optional properties, as keys of `_FLAGS`.
    """
    register_verifier(op)(_verify_cast)
    extend_op(
        op,
        _format_cast_syntax(*(_FLAGS[flag][1] for flag in flags)),
        input=operand_def(source),
        result=result_def(target),
        custom_directives=(RoundingMode,),
        **{flag: _FLAGS[flag][0] for flag in flags},
    )


_NO_OVERFLOW = arith.IntegerOverflowAttr("none")
_FLAGS = {
    "nonNeg": (opt_prop_def(UnitAttr), "(`nneg` $nonNeg^)?"),
    "fastmath": (opt_prop_def(arith.FastMathFlagsAttr), FASTMATH),
    "roundingmode": (opt_prop_def(IntegerAttr), ROUNDING),
    "overflowFlags": (
        opt_prop_def(arith.IntegerOverflowAttr, default_value=_NO_OVERFLOW),
        "(`overflow` `` $overflowFlags^)?",
    ),
}
_INTEGERS, _FLOATS = container_of(IntegerType), arith.floatingPointLike
_INDICES = arith.signlessIntegerLike

_extend_cast(arith.ExtSIOp, _INTEGERS, _INTEGERS)
_extend_cast(arith.ExtUIOp, _INTEGERS, _INTEGERS, "nonNeg")
_extend_cast(arith.TruncIOp, _INTEGERS, _INTEGERS, "overflowFlags")
_extend_cast(arith.ExtFOp, _FLOATS, _FLOATS, "fastmath")
_extend_cast(arith.TruncFOp, _FLOATS, _FLOATS, "roundingmode", "fastmath")
_extend_cast(arith.SIToFPOp, _INTEGERS, _FLOATS)
_extend_cast(arith.UIToFPOp, _INTEGERS, _FLOATS, "nonNeg")
_extend_cast(arith.FPToSIOp, _FLOATS, _INTEGERS)
_extend_cast(arith.FPToUIOp, _FLOATS, _INTEGERS)
_extend_cast(arith.IndexCastOp, _INDICES, _INDICES)


@irdl_op_definition
class IndexCastUIOp(IRDLOperation):
    """Casts between `index` and an integer type, with zero extension."""

    name = "arith.index_castui"

    input = operand_def(_INDICES)
    result = result_def(_INDICES)

    nonNeg = opt_prop_def(UnitAttr)

    traits = traits_def(Pure())

    assembly_format = _format_cast_syntax(_FLAGS["nonNeg"][1])

    def verify_(self) -> None:
        _verify_cast(self)


OPS = (FlushDenormalsOp, SubUIExtendedOp, RemfOp, IndexCastUIOp)
