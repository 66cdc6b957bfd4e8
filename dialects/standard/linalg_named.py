"""Linalg's named ops: a class for each one that xDSL lacks, and a shared parser and verifier."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from xdsl.dialects.builtin import (
    AffineMapAttr,
    ArrayAttr,
    DenseIntElementsAttr,
    DenseIntOrFPElementsAttr,
    TensorType,
    i32,
    i64,
)
from xdsl.dialects.linalg import Linalg
from xdsl.dialects.linalg.abstract_ops import NamedOperation
from xdsl.dialects.linalg.attrs import IteratorTypeAttr
from xdsl.ir import Attribute, Block, BlockArgument, Operation, Region, SSAValue
from xdsl.ir.affine import AffineMap
from xdsl.irdl import irdl_op_definition, opt_prop_def
from xdsl.parser import Parser
from xdsl.utils.exceptions import VerifyException

from memplan.dialects.arrays import create_dense_array
from memplan.dialects.memo import cache_by_identity
from memplan.dialects.standard import syntax
from memplan.dialects.standard.extensions import (
    extend_op,
    register_completer,
    register_parser,
    register_verifier,
)
from memplan.dialects.standard.linalg_bodies import (
    TypeFn,
    TypeFnAttr,
    get_body_argument_type,
    has_unsigned_cast,
)
from memplan.dialects.standard.linalg_checks import verify_structured
from memplan.dialects.standard.linalg_specs import NAMED_OP_SPECS, ElementwiseKindAttr
from memplan.dialects.traversal import copy_block, get_operands
from memplan.dialects.values import get_shape

_PROPERTY_TYPES: dict[str, Any] = {
    "strides": DenseIntElementsAttr,
    "dilations": DenseIntElementsAttr,
    "indexing_maps": ArrayAttr[AffineMapAttr],
    "cast": TypeFnAttr,
    "kind": ElementwiseKindAttr,
}
_LEADING_PROPERTIES = ("kind", "indexing_maps")  # printed before the attribute dictionary
_PARALLEL, _REDUCTION = IteratorTypeAttr.parallel(), IteratorTypeAttr.reduction()
_COMMUTATIVE = ("arith.addf", "arith.addi", "arith.mulf", "arith.muli")
_MAX_UPSTREAM_BODY_OPS = 8

UPSTREAM_NAMED_OPS: dict[str, Any] = {
    op.name: op for op in Linalg.operations if op.name in NAMED_OP_SPECS
}


def get_default_maps(op: Operation) -> Sequence[AffineMap]:
    """Returns the indexing maps that the named `op` has without an `indexing_maps` property."""
    if (spec := NAMED_OP_SPECS[op.name]).signature is not None:
        return spec.build_maps(op.properties)
    return _build_elementwise_maps(*[len(get_shape(operand)) for operand in get_operands(op)])


@lru_cache(maxsize=1024)
def _build_elementwise_maps(*ranks: int) -> Sequence[AffineMap]:
    identity, scalar = AffineMap.identity(ranks[-1]), AffineMap(ranks[-1], 0, ())
    return tuple(identity if rank else scalar for rank in ranks)


def get_named_op_maps(op: Operation) -> Sequence[AffineMap]:
    """Returns the explicit indexing maps of the named `op`, or else its default maps."""
    declared = op.properties.get("indexing_maps")
    if isinstance(declared, ArrayAttr) and declared.data:
        return [attribute.data for attribute in declared]
    return get_default_maps(op)


def has_default_maps(op: Operation) -> bool:
    return [*get_named_op_maps(op)] == [*get_default_maps(op)]


def get_reduction_flags(maps: Sequence[AffineMap]) -> tuple[bool, ...]:
    """Returns for each loop whether it is a reduction: the last of `maps`, the output's, does not
    use it.
    """
    return _compute_unused_loop_flags(maps[-1])


@cache_by_identity
def _compute_unused_loop_flags(indexing_map: AffineMap) -> tuple[bool, ...]:
    used_loops = {loop for index in indexing_map.results for loop in index.used_dims()}
    return tuple(loop not in used_loops for loop in range(indexing_map.num_dims))


def _compute_fingerprint(body: Block) -> Any:
    """Returns the expression trees that `body` yields, with commutative operands sorted, for
    comparing bodies. Returns None if `body` is empty or longer than any that xDSL builds.
    """

    def build_tree(value: SSAValue) -> Any:
        if isinstance(value, BlockArgument) and value.block is body:
            return value.index
        if not isinstance(op := value.owner, Operation) or op.parent is not body:
            return value
        operands = [*map(build_tree, op.operands)]
        return (
            op.name,
            value.type,
            *sorted(operands, key=str if op.name in _COMMUTATIVE else _get_constant_key),
        )

    if len(body.ops) > _MAX_UPSTREAM_BODY_OPS or body.last_op is None:
        return None
    return [*map(build_tree, body.last_op.operands)]


def _get_constant_key(_: object) -> int:
    """A sort key that leaves the order unchanged."""
    return 0


@lru_cache(maxsize=1024)
def _build_upstream_body(name: str, types: tuple[Attribute, ...]) -> Block:
    """Returns the body that xDSL gives the op `name` for the element `types`. It is cached, so the
    caller must not modify it.
    """
    *inputs, output = Block(arg_types=types).args
    return UPSTREAM_NAMED_OPS[name].get_hidden_region(inputs, [output]).block


@lru_cache(maxsize=1024)
def _compute_incorrect_fingerprint(name: str, types: tuple[Attribute, ...], unsigned: bool) -> Any:
    """Returns the fingerprint of xDSL's body for the op `name` if that body is incorrect, None if
    it is correct, and `()` if xDSL cannot build it.

    xDSL's bodies omit casts, and its pooling bodies compare with the window operand.
    """
    cast = {"cast": TypeFnAttr(TypeFn.CAST_UNSIGNED)} if unsigned else {}
    try:
        fingerprint = _compute_fingerprint(_build_upstream_body(name, types))
    except Exception:  # xDSL asserts on element types that it does not support
        return ()
    return (
        None
        if fingerprint == _compute_fingerprint(NAMED_OP_SPECS[name].build_body(types, cast))
        else fingerprint
    )


def _find_incorrect_fingerprint(
    name: str, operands: Sequence[SSAValue], entries: Mapping[str, Attribute]
) -> Any:
    """Calls `_compute_incorrect_fingerprint` for `operands` and the cast in `entries`."""
    types = tuple(get_body_argument_type(operand.type) for operand in operands)
    return _compute_incorrect_fingerprint(name, types, has_unsigned_cast(entries))


def has_upstream_body(op: Operation) -> bool:
    """Returns whether xDSL's parser would reconstruct the body that the named `op` has."""
    if _find_incorrect_fingerprint(op.name, op.operands, op.attributes) is not None:
        return False
    return _compute_fingerprint(op.regions[0].block) == _compute_fingerprint(
        NAMED_OP_SPECS[op.name].build_body(op.operand_types, {})
    )


def get_named_op_body(op: Operation) -> Block:
    """Returns the body of the named `op`, or a corrected one if it has xDSL's incorrect default
    body.
    """
    body = op.regions[0].block
    if type(op) is UPSTREAM_NAMED_OPS.get(op.name):
        incorrect_fingerprint = _find_incorrect_fingerprint(op.name, op.operands, op.attributes)
        if incorrect_fingerprint and incorrect_fingerprint == _compute_fingerprint(body):
            return NAMED_OP_SPECS[op.name].build_body(op.operand_types, op.attributes)
    return body


def create_named_op(
    cls: type[Any],
    inputs: Sequence[SSAValue],
    outputs: Sequence[SSAValue],
    result_types: Sequence[Attribute] | None = None,
    entries: Mapping[str, Attribute] | None = None,
) -> NamedOperation:
    """Creates a named op of class `cls`, for more element types than xDSL's constructors accept.

    `entries` are its properties and attributes. `result_types` defaults to the types of the tensor
    `outputs`.
    """
    spec, operands, entries = NAMED_OP_SPECS[cls.name], (*inputs, *outputs), entries or {}
    spec.check_operands(len(inputs), len(outputs))
    if result_types is None:
        result_types = [output.type for output in outputs if isinstance(output.type, TensorType)]
    types = tuple(get_body_argument_type(operand.type) for operand in operands)
    properties = {key: entries[key] for key in spec.properties if key in entries}
    if (
        cls.name in UPSTREAM_NAMED_OPS
        and _find_incorrect_fingerprint(cls.name, operands, properties) is None
    ):
        # xDSL's body is copied to match its operand order, which xDSL's passes preserve.
        body = copy_block(_build_upstream_body(cls.name, types), {})
    else:
        body = spec.build_body(types, properties)
    return create_structured_op(cls, inputs, outputs, result_types, entries, Region(body))


def create_structured_op(
    cls: type[Any],
    inputs: Sequence[SSAValue],
    outputs: Sequence[SSAValue],
    result_types: Sequence[Attribute],
    entries: Mapping[str, Attribute],
    body: Region,
) -> Any:
    """Creates a `cls` op with `body`. `entries` are its properties and attributes."""
    properties, attributes = syntax.split_properties(cls, entries)
    segments = create_dense_array(i32, len(inputs), len(outputs))
    return cls.create(
        operands=[*inputs, *outputs],
        result_types=result_types,
        properties=properties | {"operandSegmentSizes": segments},
        attributes=attributes,
        regions=[body],
    )


def create_fill(scalar: SSAValue, outputs: Sequence[SSAValue]) -> NamedOperation:
    return create_named_op(UPSTREAM_NAMED_OPS["linalg.fill"], [scalar], outputs)


@register_parser(*UPSTREAM_NAMED_OPS.values())
def _parse_named_op(cls: type[Any], parser: Parser) -> Any:
    position = parser.pos
    entries: dict[str, Attribute] = {}
    while key := parser.parse_optional_keyword_in(_LEADING_PROPERTIES):
        parser.parse_punctuation("=")
        entries[key] = parser.parse_attribute()
    entries |= parser.parse_optional_attr_dict()
    inputs = syntax.parse_typed_operands(parser, "ins")
    outputs = syntax.parse_typed_operands(parser, "outs")
    if parser.parse_optional_keyword("attrs"):  # as xDSL prints them
        parser.parse_punctuation("=")
        entries |= parser.parse_optional_attr_dict()
    result_types = syntax.parse_result_types(parser)
    try:
        return create_named_op(cls, inputs, outputs, result_types, entries)
    except VerifyException as error:
        parser.raise_error(f"{cls.name}: {error}", position)


@register_verifier(*UPSTREAM_NAMED_OPS.values())
def _verify_named_op(op: NamedOperation) -> None:
    NAMED_OP_SPECS[op.name].check_operands(len(op.inputs), len(op.outputs))
    maps = get_named_op_maps(op)
    verify_structured(op, 1, maps, maps[-1].num_dims)


@register_completer(*UPSTREAM_NAMED_OPS.values())
def _complete_named_op(op: NamedOperation) -> None:
    """Fills in the default strides, dilations and indexing maps of `op`, and corrects its body."""
    spec = NAMED_OP_SPECS[op.name]
    if "strides" in spec.properties:
        ones = DenseIntOrFPElementsAttr.from_list(TensorType(i64, [2]), [1, 1])  # all are 2-D
        op.properties.setdefault("strides", ones)
        op.properties.setdefault("dilations", ones)
    if op.properties.get("indexing_maps") == ArrayAttr([]):
        op.properties["indexing_maps"] = ArrayAttr(map(AffineMapAttr, get_default_maps(op)))
    spec.check_operands(len(op.inputs), len(op.outputs))
    if (body := get_named_op_body(op)) is not op.body.block:
        op.body.erase_block(op.body.block)
        op.body.add_block(body)


for _name in "linalg.matmul", "linalg.copy":
    extend_op(UPSTREAM_NAMED_OPS[_name], cast=opt_prop_def(TypeFnAttr))


class NamedOp(NamedOperation):
    """A named op that xDSL lacks. The spec for its name determines its maps and body."""

    @classmethod
    def get_hidden_region(cls, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> Region:
        return Region(
            NAMED_OP_SPECS[cls.name].build_body([value.type for value in (*inputs, *outputs)], {})
        )

    def get_default_indexing_maps(self) -> Sequence[AffineMap]:
        return get_default_maps(self)

    def get_indexing_maps(self) -> ArrayAttr[AffineMapAttr]:
        return ArrayAttr(map(AffineMapAttr, get_named_op_maps(self)))

    def get_iterator_types(self) -> ArrayAttr[IteratorTypeAttr]:
        return ArrayAttr(
            _REDUCTION if is_reduction else _PARALLEL
            for is_reduction in get_reduction_flags(get_named_op_maps(self))
        )

    def verify_(self) -> None:
        _verify_named_op(self)

    @classmethod
    def parse(cls, parser: Parser) -> Any:
        return _parse_named_op(cls, parser)


def _define_op_class(name: str) -> type[NamedOp]:
    class_name = name.removeprefix("linalg.").title().replace("_", "") + "Op"
    fields = {key: opt_prop_def(_PROPERTY_TYPES[key]) for key in NAMED_OP_SPECS[name].properties}
    return irdl_op_definition(type(class_name, (NamedOp,), {"name": name, **fields}))


OPS = tuple(_define_op_class(name) for name in NAMED_OP_SPECS if name not in UPSTREAM_NAMED_OPS)
