"""The specs of linalg's named ops: the loops, indexing maps and body of each.

A signature lists the loops, then the indices of each operand. A loop that does not index the output
is a reduction. `H` is the window that slides along `h`: where both are loops, the first input is
indexed by `h * stride + H * dilation`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from xdsl.dialects.builtin import DenseIntOrFPElementsAttr
from xdsl.ir import Attribute, Block, Data, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineExpr, AffineMap
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from memplan.dialects.standard.linalg_bodies import (
    ARITY,
    BodyBuilder,
    BodyFormula,
    build_copy,
    build_multiply_accumulate,
    create_elementwise_formula,
    create_pooling_formula,
)

_CONTRACTIONS = {
    "dot": "k: k,k,",
    "matvec": "mk: mk,k,m",
    "vecmat": "nk: k,kn,n",
    "matmul": "mnk: mk,kn,mn",
    "matmul_transpose_a": "mnk: km,kn,mn",
    "matmul_transpose_b": "mnk: mk,nk,mn",
    "batch_matvec": "bmk: bmk,bk,bm",
    "batch_vecmat": "bnk: bk,bkn,bn",
    "batch_matmul": "bmnk: bmk,bkn,bmn",
    "batch_matmul_transpose_a": "bmnk: bkm,bkn,bmn",
    "batch_matmul_transpose_b": "bmnk: bmk,bnk,bmn",
    "batch_reduce_matmul": "bmnk: bmk,bkn,mn",
    "mmt4d": "mnkpqr: mkpr,nkqr,mnpq",
    "batch_mmt4d": "bmnkpqr: bmkpr,bnkqr,bmnpq",
    "conv_1d": "wW: w,W,w",
    "conv_2d": "hwHW: hw,HW,hw",
    "conv_3d": "dhwDHW: dhw,DHW,dhw",
}
_CONVOLUTIONS = {
    "conv_1d_ncw_fcw": "nfwcW: ncw,fcW,nfw",
    "conv_1d_nwc_wcf": "nwfWc: nwc,Wcf,nwf",
    "conv_2d_nchw_fchw": "nfhwcHW: nchw,fcHW,nfhw",
    "conv_2d_nhwc_fhwc": "nhwfHWc: nhwc,fHWc,nhwf",
    "conv_2d_nhwc_hwcf": "nhwfHWc: nhwc,HWcf,nhwf",
    "conv_2d_ngchw_fgchw": "ngfhwcHW: ngchw,fgcHW,ngfhw",
    "conv_2d_ngchw_gfchw": "ngfhwcHW: ngchw,gfcHW,ngfhw",
    "conv_2d_nhwgc_gfhwc": "nhwgfHWc: nhwgc,gfHWc,nhwgf",
    "conv_3d_ncdhw_fcdhw": "nfdhwcDHW: ncdhw,fcDHW,nfdhw",
    "conv_3d_ndhwc_dhwcf": "ndhwfDHWc: ndhwc,DHWcf,ndhwf",
    "depthwise_conv_1d_ncw_cw": "nwcW: ncw,cW,ncw",
    "depthwise_conv_1d_nwc_wc": "nwcW: nwc,Wc,nwc",
    "depthwise_conv_1d_nwc_wcm": "nwcmW: nwc,Wcm,nwcm",
    "depthwise_conv_2d_nchw_chw": "nhwcHW: nchw,cHW,nchw",
    "depthwise_conv_2d_nhwc_hwc": "nhwcHW: nhwc,HWc,nhwc",
    "depthwise_conv_2d_nhwc_hwcm": "nhwcmHW: nhwc,HWcm,nhwcm",
    "depthwise_conv_3d_ncdhw_cdhw": "ndhwDHWc: ncdhw,cDHW,ncdhw",
    "depthwise_conv_3d_ndhwc_dhwc": "ndhwDHWc: ndhwc,DHWc,ndhwc",
    "depthwise_conv_3d_ndhwc_dhwcm": "ndhwmDHWc: ndhwc,DHWcm,ndhwcm",
}
_QUANTIZED_CONVOLUTIONS = (
    "conv_2d_nchw_fchw",
    "conv_2d_nhwc_fhwc",
    "conv_2d_nhwc_hwcf",
    "conv_2d_ngchw_gfchw",
    "conv_2d_nhwgc_gfhwc",
    "conv_3d_ndhwc_dhwcf",
    "depthwise_conv_2d_nhwc_hwc",
    "depthwise_conv_2d_nhwc_hwcm",
)
_POOLINGS = {
    "ncw": "sum max",
    "nwc": "sum max min max_unsigned min_unsigned",
    "nchw": "sum max",
    "nhwc": "sum max min max_unsigned min_unsigned",
    "ndhwc": "sum max min",
}
_POINTWISE = (
    "abs add ceil div div_unsigned erf exp floor log max min mul negf powf reciprocal round "
    "rsqrt select sqrt square sub tanh"
)
_FUNCTION_NAMES = {"sum": "add", "max": "max_signed", "min": "min_signed"}
_WINDOW_PROPERTIES = ("strides", "dilations")


@irdl_attr_definition
class ElementwiseKindAttr(Data[str]):
    """The `kind` property of `linalg.elementwise`: the name of its function."""

    name = "linalg.elementwise_kind"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> str:
        with parser.in_angle_brackets():
            return parser.expect(
                lambda: parser.parse_optional_keyword_in(ARITY), "unknown elementwise kind"
            )

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")


@dataclass(frozen=True)
class NamedOpSpec:
    """The definition of one named op. `formula` builds its body, and `properties` names its
    optional properties.
    """

    formula: BodyFormula
    input_count: int | None
    """None if the `kind` property determines the count."""
    signature: str | None = None
    """None if every operand is indexed like the output, or if the op must have `indexing_maps`."""
    properties: tuple[str, ...] = ()

    def check_operands(self, input_count: int, output_count: int) -> None:
        if output_count != 1 or self.input_count not in (input_count, None):
            raise VerifyException(
                f"expected {self.input_count or 'some'} inputs and 1 output, "
                f"but got {input_count} and {output_count}"
            )

    def build_body(self, types: Sequence[Attribute], properties: Mapping[str, Attribute]) -> Block:
        body = BodyBuilder(types, properties)
        return body.finish(self.formula(body))

    def build_maps(self, properties: Mapping[str, Attribute]) -> tuple[AffineMap, ...]:
        """Returns the maps of `signature`, with the strides and dilations in `properties`."""
        assert self.signature is not None
        return _parse_signature(
            self.signature, *(_get_dense_values(properties.get(key)) for key in _WINDOW_PROPERTIES)
        )


def _get_dense_values(attribute: Attribute | None) -> tuple[int, ...] | None:
    return attribute.get_values() if isinstance(attribute, DenseIntOrFPElementsAttr) else None


@cache
def _parse_signature(
    signature: str, strides: tuple[int, ...] | None, dilations: tuple[int, ...] | None
) -> tuple[AffineMap, ...]:
    """Returns the indexing map of each operand in `signature`. `strides` and `dilations` default to
    1.
    """
    loops, operands = signature.split(": ")
    dims: dict[str, AffineExpr] = {loop: AffineDimExpr(index) for index, loop in enumerate(loops)}
    windows = [loop for loop in loops if loop.isupper()]
    strides, dilations = (factors or (1,) * len(windows) for factors in (strides, dilations))
    for factors in strides, dilations:
        if len(factors) != len(windows) or min(factors, default=1) < 1:
            raise VerifyException(
                f"expected {len(windows)} positive strides and dilations, but got {list(factors)}"
            )
    windowed_dims = dims | {
        window.lower(): dims[window.lower()] * stride + dims[window] * dilation
        for window, stride, dilation in zip(windows, strides, dilations)
    }
    return tuple(
        AffineMap(
            len(loops), 0, tuple((dims if position else windowed_dims)[loop] for loop in indices)
        )
        for position, indices in enumerate(operands.split(","))
    )


def _with_zero_points(spec: NamedOpSpec) -> NamedOpSpec:
    """Returns the quantized variant of `spec`, which has two more scalar inputs."""
    inputs, _, output = (spec.signature or "").rpartition(",")
    return replace(spec, input_count=4, signature=f"{inputs},,,{output}")


def _build_elementwise_by_kind(body: BodyBuilder) -> SSAValue:
    kind = body.properties.get("kind")
    if not isinstance(kind, ElementwiseKindAttr):
        raise VerifyException(f"expected an elementwise kind, but got {kind}")
    return body.apply(kind.data, *body.inputs)


def _build_specs() -> dict[str, NamedOpSpec]:
    specs = {
        name: NamedOpSpec(build_multiply_accumulate, 2, signature)
        for name, signature in _CONTRACTIONS.items()
    }
    for name in "matmul", "batch_matmul":
        specs[f"quantized_{name}"] = _with_zero_points(specs[name])
    specs["contract"] = NamedOpSpec(build_multiply_accumulate, 2)
    for name in "matmul", "batch_matmul", "batch_reduce_matmul", "contract":
        specs[name] = replace(specs[name], properties=("indexing_maps", "cast"))
    for name, signature in _CONVOLUTIONS.items():
        specs[name] = NamedOpSpec(build_multiply_accumulate, 2, signature, _WINDOW_PROPERTIES)
    for name in _QUANTIZED_CONVOLUTIONS:
        specs[f"{name}_q"] = _with_zero_points(specs[name])
    for layout, kinds in _POOLINGS.items():
        window = layout.strip("nc").upper()
        signature = f"{layout}{window}: {layout},{window},{layout}"
        for kind in kinds.split():
            formula = create_pooling_formula(_FUNCTION_NAMES.get(kind, kind))
            specs[f"pooling_{layout}_{kind}"] = NamedOpSpec(
                formula, 2, signature, _WINDOW_PROPERTIES
            )
    for name in _POINTWISE.split():
        function = _FUNCTION_NAMES.get(name, name)
        specs[name] = NamedOpSpec(create_elementwise_formula(function), ARITY[function])
    specs["elementwise"] = NamedOpSpec(
        _build_elementwise_by_kind, None, None, ("kind", "indexing_maps")
    )
    specs["copy"] = NamedOpSpec(build_copy, 1, None, ("cast",))
    specs["fill"] = NamedOpSpec(build_copy, 1)
    return {f"linalg.{name}": spec for name, spec in specs.items()}


NAMED_OP_SPECS = _build_specs()
