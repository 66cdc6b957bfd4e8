"""Builders for the implicit scalar bodies of linalg's named ops."""

from collections.abc import Callable, Mapping, Sequence
from enum import auto

from xdsl.dialects import arith, math
from xdsl.dialects.builtin import (
    AnyFloat,
    FloatAttr,
    IndexType,
    IntegerType,
    MemRefType,
    TensorType,
    i1,
)
from xdsl.dialects.linalg.ops import YieldOp
from xdsl.dialects.utils import EnumAttribute
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException
from xdsl.utils.str_enum import StrEnum

_UNARY: dict[str, type[Operation]] = {
    "abs": math.AbsFOp,
    "negf": arith.NegfOp,
    **{
        op.name.removeprefix("math."): op
        for op in math.Math.operations
        if issubclass(op, math.FloatingPointLikeUnaryMathOperation) and op is not math.AbsFOp
    },
}
# The op for floats, for integers, and for `i1`. None where the function is undefined.
_BINARY: dict[str, tuple[type[Operation] | None, ...]] = {
    "add": (arith.AddfOp, arith.AddiOp, arith.OrIOp),
    "sub": (arith.SubfOp, arith.SubiOp, None),
    "mul": (arith.MulfOp, arith.MuliOp, arith.AndIOp),
    "div": (arith.DivfOp, arith.DivSIOp, None),
    "div_unsigned": (None, arith.DivUIOp, None),
    "max_signed": (arith.MaximumfOp, arith.MaxSIOp, arith.MaxSIOp),
    "min_signed": (arith.MinimumfOp, arith.MinSIOp, arith.MinSIOp),
    "max_unsigned": (arith.MaximumfOp, arith.MaxUIOp, arith.MaxUIOp),
    "min_unsigned": (arith.MinimumfOp, arith.MinUIOp, arith.MinUIOp),
    "powf": (math.PowFOp, None, None),
}
ARITY = {
    **dict.fromkeys([*_UNARY, "square", "reciprocal"], 1),
    **dict.fromkeys(_BINARY, 2),
    "select": 3,
}


class TypeFn(StrEnum):
    """The signedness with which a named op casts its inputs."""

    CAST_SIGNED = auto()
    CAST_UNSIGNED = auto()


@irdl_attr_definition
class TypeFnAttr(EnumAttribute[TypeFn]):
    """The `cast` attribute of a named op, such as `#linalg.type_fn<cast_unsigned>`."""

    name = "linalg.type_fn"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> TypeFn:
        with parser.in_angle_brackets():
            return super().parse_parameter(parser)

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            super().print_parameter(printer)


def has_unsigned_cast(entries: Mapping[str, Attribute]) -> bool:
    # Compares the text, because the attribute is unregistered if the parser lacks `TypeFnAttr`.
    return "cast" in entries and TypeFn.CAST_UNSIGNED in str(entries["cast"])


def get_body_argument_type(operand_type: Attribute) -> Attribute:
    """Returns the element type of a tensor or memref `operand_type`, or else the type itself."""
    is_shaped = isinstance(operand_type, TensorType | MemRefType)
    return operand_type.element_type if is_shaped else operand_type


class BodyBuilder:
    """Builds the body of a named op: a block with one argument per operand, the output last."""

    def __init__(
        self, operand_types: Sequence[Attribute], properties: Mapping[str, Attribute]
    ) -> None:
        self.block = Block(arg_types=map(get_body_argument_type, operand_types))
        *self.inputs, self.output = self.block.args
        self.properties = properties

    def finish(self, result: SSAValue) -> Block:
        """Yields `result`, and returns the completed block."""
        self.block.add_op(YieldOp(result))
        return self.block

    def apply(self, function: str, *operands: SSAValue) -> SSAValue:
        """Emits the linalg elementwise function called `function` on `operands`, and returns its
        result.
        """
        if len(operands) != ARITY[function]:
            raise VerifyException(f"{function} takes {ARITY[function]} inputs, not {len(operands)}")
        scalar_type = operands[-1].type
        if function == "select":
            return self._emit(arith.SelectOp, operands, scalar_type)
        if function == "square":
            return self.apply("mul", *operands, *operands)
        is_float = isinstance(scalar_type, AnyFloat)
        if function == "reciprocal" and is_float:
            self.block.add_op(one := arith.ConstantOp(FloatAttr(1.0, scalar_type)))
            return self.apply("div", one.result, *operands)
        op_classes = _BINARY.get(function) or (_UNARY.get(function), None, None)
        op_class = op_classes[0 if is_float else 2 if scalar_type == i1 else 1]
        if op_class is None:
            raise VerifyException(f"{function} is not defined on {scalar_type}")
        return self._emit(op_class, operands, scalar_type)

    def cast(self, value: SSAValue, unsigned: bool = False) -> SSAValue:
        """Converts `value` to the element type of the output."""
        source, target = value.type, self.output.type
        if source == target:
            return value
        unsigned |= has_unsigned_cast(self.properties)
        return self._emit(_select_cast_op(source, target, unsigned), [value], target)

    def _emit(
        self, op_class: type[Operation], operands: Sequence[SSAValue], result_type: Attribute
    ) -> SSAValue:
        self.block.add_op(new_op := op_class.create(operands=operands, result_types=[result_type]))
        return new_op.results[0]


def _select_cast_op(source: Attribute, target: Attribute, unsigned: bool) -> type[Operation]:
    if isinstance(source, IntegerType) and isinstance(target, IntegerType):
        if source.bitwidth > target.bitwidth:
            return arith.TruncIOp
        return arith.ExtUIOp if unsigned else arith.ExtSIOp
    if isinstance(source, AnyFloat) and isinstance(target, AnyFloat):
        return arith.TruncFOp if source.bitwidth > target.bitwidth else arith.ExtFOp
    if isinstance(source, IntegerType) and isinstance(target, AnyFloat):
        return arith.UIToFPOp if unsigned else arith.SIToFPOp
    if isinstance(source, AnyFloat) and isinstance(target, IntegerType):
        return arith.FPToUIOp if unsigned else arith.FPToSIOp
    if {type(source), type(target)} == {IndexType, IntegerType}:
        return arith.IndexCastOp
    raise VerifyException(f"cannot convert {source} to {target}")


BodyFormula = Callable[[BodyBuilder], SSAValue]


def build_copy(body: BodyBuilder) -> SSAValue:
    return body.cast(body.inputs[0])


def create_elementwise_formula(function: str) -> BodyFormula:
    return lambda body: body.apply(function, *body.inputs)


def build_multiply_accumulate(body: BodyBuilder) -> SSAValue:
    """Emits `output + lhs * rhs`. Any further inputs are the zero points of the first two."""
    factors: list[SSAValue] = []
    for position, operand in enumerate(body.inputs[:2]):
        factor = body.cast(operand)
        if zero_points := body.inputs[2:]:
            factor = body.apply("sub", factor, body.cast(zero_points[position]))
        factors.append(factor)
    return body.apply("add", body.output, body.apply("mul", *factors))


def create_pooling_formula(function: str) -> BodyFormula:
    """Returns a formula that combines the output with the first input by `function`. The second
    input only gives the shape of the window.
    """
    unsigned = function.endswith("unsigned")
    return lambda body: body.apply(function, body.output, body.cast(body.inputs[0], unsigned))
