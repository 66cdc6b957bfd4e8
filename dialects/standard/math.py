"""The math ops that xDSL lacks."""

from typing import ClassVar

from xdsl.dialects import math
from xdsl.dialects.arith import FastMathFlagsAttr
from xdsl.dialects.builtin import AnyFloat, i1
from xdsl.irdl import (
    IRDLOperation,
    ParsePropInAttrDict,
    VarConstraint,
    irdl_op_definition,
    irdl_to_attr_constraint,
    operand_def,
    prop_def,
    result_def,
    traits_def,
)
from xdsl.traits import Pure

from memplan.dialects.standard.arith import FASTMATH, add_rounding_mode


@irdl_op_definition
class ErfcOp(math.FloatingPointLikeUnaryMathOperation):
    """The complementary error function, `1 - erf(x)`."""

    name = "math.erfc"

    traits = traits_def(Pure())


class _FloatOperation(IRDLOperation):
    """Base class of the pure ops on scalar floats that take fast-math flags."""

    T: ClassVar = VarConstraint("T", irdl_to_attr_constraint(AnyFloat))

    fastmath = prop_def(FastMathFlagsAttr, default_value=FastMathFlagsAttr("none"))

    traits = traits_def(Pure())

    assembly_format = f"$operand {FASTMATH} attr-dict `:` type($operand)"


class _ClassificationOp(_FloatOperation):
    """Base class of the ops that test the class of a float."""

    operand = operand_def(_FloatOperation.T)
    result = result_def(i1)

    irdl_options = (ParsePropInAttrDict(),)

    assembly_format = "$operand attr-dict `:` type($operand)"


@irdl_op_definition
class IsFiniteOp(_ClassificationOp):
    """Tests whether a float is neither infinite nor NaN."""

    name = "math.isfinite"


@irdl_op_definition
class IsInfOp(_ClassificationOp):
    """Tests whether a float is infinite."""

    name = "math.isinf"


@irdl_op_definition
class IsNaNOp(_ClassificationOp):
    """Tests whether a float is NaN."""

    name = "math.isnan"


@irdl_op_definition
class IsNormalOp(_ClassificationOp):
    """Tests whether a float is normal: not zero, subnormal, infinite or NaN."""

    name = "math.isnormal"


@irdl_op_definition
class SincosOp(_FloatOperation):
    """Computes the sine and the cosine of one operand."""

    name = "math.sincos"

    operand = operand_def(_FloatOperation.T)
    sin = result_def(_FloatOperation.T)
    cos = result_def(_FloatOperation.T)


@irdl_op_definition
class ClampFOp(_FloatOperation):
    """Clamps `value` to the range from `min` to `max`."""

    name = "math.clampf"

    value = operand_def(_FloatOperation.T)
    min = operand_def(_FloatOperation.T)
    max = operand_def(_FloatOperation.T)
    result = result_def(_FloatOperation.T)

    assembly_format = (
        f"$value `to` ` ` `[` $min `,` $max `]` {FASTMATH} attr-dict `:` type($result)"
    )


add_rounding_mode(math.FmaOp, "$a `,` $b `,` $c")

OPS = (ErfcOp, IsFiniteOp, IsInfOp, IsNaNOp, IsNormalOp, SincosOp, ClampFOp)
