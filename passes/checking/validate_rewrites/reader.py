"""Converts a function's IR to a `Snapshot`, once before a pass and once after it."""

from collections.abc import Callable, Hashable, Sequence
from copy import copy
from functools import lru_cache, partial, reduce
from typing import Any

from xdsl.dialects import arith
from xdsl.dialects.builtin import FloatAttr, IndexType, IntegerAttr, MemRefType, NoneAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.ir.affine import (
    AffineBinaryOpExpr,
    AffineBinaryOpKind,
    AffineConstantExpr,
    AffineDimExpr,
    AffineExpr,
    AffineMap,
    AffineSymExpr,
)
from xdsl.utils.exceptions import VerifyException

from memplan.analysis.sizes.inference import find_leading_assertions
from memplan.analysis.sizes.integers import ScalarOpSpec, is_integer, is_scalar_op, wrap_integer
from memplan.dialects.effects import is_side_effect_free
from memplan.dialects.locations import format_value_name
from memplan.dialects.memo import cache_by_identity, cache_by_signature
from memplan.dialects.memory import DEFAULT_ALIGNMENT
from memplan.dialects.structured import as_structured
from memplan.dialects.traversal import get_dialect_name, get_operands, walk_ops
from memplan.dialects.values import get_shape
from memplan.dialects.verification import verify_op
from memplan.interfaces.control_flow import compute_reverse_postorder
from memplan.interfaces.shapes import (
    get_kept_axes,
    get_mixed_lists,
    get_reassociation,
    get_slice_parameters,
)
from memplan.passes.checking.validate_rewrites import forms
from memplan.passes.checking.validate_rewrites.errors import ValidationError
from memplan.passes.checking.validate_rewrites.forms import AffineForm, AffineForms
from memplan.passes.checking.validate_rewrites.program import (
    VIEW_KINDS,
    Effect,
    Guard,
    Loop,
    Node,
    NodeInterner,
    RootData,
    ScalarData,
    Snapshot,
    Statement,
    Step,
    ViewData,
    walk_nodes,
)
from memplan.passes.checking.validate_rewrites.unknowns import UnknownResolver

_INDEX_OP_KINDS = {f"arith.{name}i": name for name in ("add", "sub", "mul")} | {
    f"arith.{name}si": name for name in ("floordiv", "min", "max")
}
_AFFINE_FOLDS = {"affine.apply": "min", "affine.min": "min", "affine.max": "max"}
_VIEW_OPS = {f"memref.{kind}": kind for kind in VIEW_KINDS}


class SnapshotReader:
    """Takes the two snapshots of `function`. Equal computations in both are the same `Node`."""

    def __init__(self, function: FuncOp) -> None:
        self.function = function
        self.nodes = NodeInterner()
        self.unknowns = UnknownResolver(self.nodes)
        self._old_blocks: set[Block] | None = None
        self._retained_locations: list[Attribute] = []
        self._external_values: dict[SSAValue, Node] = {}
        self._old_operands: dict[Operation, tuple[SSAValue, ...]] = {}

    def read_original(self) -> Snapshot:
        """Returns the snapshot before the pass. Must be called before `read_rewritten`."""
        snapshot = self._read_function()
        assertions = find_leading_assertions(self.function)
        snapshot.preconditions = [self._values[assertion.arg] for assertion in assertions]
        self._old_blocks = set(snapshot.blocks)
        self.unknowns.close()
        return snapshot

    def read_rewritten(self) -> Snapshot:
        return self._read_function()

    def _read_function(self) -> Snapshot:
        self._snapshot = snapshot = Snapshot()
        self._values: dict[SSAValue, Node] = {}
        self._allocation_blocks: dict[Node, Block] = {}
        self._escaping: list[Node] = []
        self._read_regions(self.function)
        snapshot.shared.update(n for n in walk_nodes(self._escaping, "dim") if n.kind == "alloc")
        return snapshot

    def _read_regions(self, op: Operation) -> None:
        for region in op.regions:
            for block in dict.fromkeys((*compute_reverse_postorder(region), *region.blocks)):
                for argument in block.args:
                    self._values[argument] = self._make_unknown_node(argument, None, ())
                self._snapshot.blocks[block] = self._read_block(block, block)

    def _read_block(self, block: Block, original_block: Block) -> list[Step]:
        """Returns the steps of `block`.

        `original_block` is `block` itself or, if the pass created `block`, the pre-existing block
        that encloses it.
        """
        steps: list[Step] = []
        for op in block.ops:
            operands = [self._values.get(v) or self._get_node(v, op) for v in get_operands(op)]
            if get_dialect_name(op) in ("memref", "linalg"):
                self._verify_if_changed(op)
            if statement := None if op.results else self._read_statement(op, operands):
                loaded = [operand for operand in statement.reads if isinstance(operand, Node)]
                self._record_buffer_uses((*operands, *loaded), original_block)
                steps.append(statement)
            elif op.name == "memref.alloc":
                steps.append(
                    self._read_allocation(op, operands, original_block, block is not original_block)
                )
            elif node := self._read_scalar_or_view(op, operands):
                self._values[op.results[0]] = node
                steps += [node] * (node.kind in VIEW_KINDS)
            elif op.results and _is_pure(op):
                self._read_pure_op(op)
            elif op.regions and (step := self._read_new_control_flow(op, operands, original_block)):
                steps.append(step)
            elif block is original_block or op.name != "scf.yield":
                steps.append(self._read_effect(op, operands, original_block))
        if block is not original_block:
            for op in block.ops:
                for result in op.results:
                    del self._values[result]
        return steps

    def _verify_if_changed(self, op: Operation) -> None:
        """Verifies `op` if the pass created it or changed its operands.

        Code is generated from a view's type, so that type must agree with the operands.
        """
        operands = get_operands(op)
        if self._old_blocks is None:
            self._old_operands[op] = operands
        elif self._old_operands.get(op) != operands:
            try:
                verify_op(op)
            except VerifyException as error:
                raise ValidationError(op, f"is malformed: {error}") from None

    def _get_node(self, value: SSAValue, user: Operation) -> Node:
        """Returns the node of `value`. After the pass, an undefined one is an error at `user`."""
        if node := self._values.get(value) or self._external_values.get(value):
            return node
        if self._old_blocks is not None:
            raise ValidationError(user, f"uses {format_value_name(value)} where it is not defined")
        return self._external_values.setdefault(value, self._make_unknown_node(value, None, ()))

    def _record_buffer_uses(self, buffers: Sequence[Node], original_block: Block) -> None:
        """Marks each of `buffers` as escaping unless it is allocated in `original_block`."""
        for node in buffers:
            while node.kind in VIEW_KINDS:
                node = node.operands[0]
            if self._allocation_blocks.get(node) is not original_block:
                self._escaping.append(node)

    def _make_unknown_node(
        self, value: SSAValue, signature: Hashable, inputs: Sequence[Node]
    ) -> Node:
        """Returns a node for `value`, whose computation is not modeled."""
        if is_integer(value.type):
            return self.unknowns.resolve(value, None, self._values)
        if not isinstance(value.type, MemRefType):
            return self.nodes("opaque", (value, signature, None), *inputs)
        shape = [self._make_extent_node(value, axis) for axis in range(len(get_shape(value)))]
        return self.nodes("buffer", RootData(value, signature), *shape, *inputs)

    def _make_extent_node(self, value: SSAValue, axis: int) -> Node:
        declared = get_shape(value)[axis]
        if declared >= 0:
            return self.nodes.make_constant(declared)
        return self.unknowns.resolve(value, axis, self._values)

    def _read_allocation(
        self, op: Operation, sizes: list[Node], original_block: Block, is_inner: bool
    ) -> Node:
        """Returns the node of the allocation `op`. With `is_inner`, each loop iteration gets a new
        buffer.
        """
        value, dynamic = op.results[0], iter(sizes)
        shape = [self.nodes.make_constant(n) if n >= 0 else next(dynamic) for n in get_shape(value)]
        iteration_operand = [self.nodes("counter")] * is_inner
        node = self.nodes(
            "alloc", RootData(value, _compute_signature(op)), *shape, *dynamic, *iteration_operand
        )
        self._values[value], self._allocation_blocks[node] = node, original_block
        buffer_type, alignment = value.type, op.properties.get("alignment")
        assert isinstance(buffer_type, MemRefType)
        is_overaligned = (
            isinstance(alignment, IntegerAttr) and alignment.value.data > DEFAULT_ALIGNMENT
        )
        if is_overaligned or op.attributes or not isinstance(buffer_type.layout, NoneAttr):
            self._snapshot.shared.add(node)
        return node

    def _read_scalar_or_view(self, op: Operation, operands: list[Node]) -> Node | None:
        """Returns the result node of `op` if it computes a scalar or a view, or else None."""
        nodes, name = self.nodes, op.name
        if name in _INDEX_OP_KINDS and isinstance(op.results[0].type, IndexType):
            return nodes(_INDEX_OP_KINDS[name], None, *operands)
        if name == "arith.constant" and isinstance(value := op.properties["value"], IntegerAttr):
            return nodes.make_constant(wrap_integer(value.value.data, value.type).constant or 0)
        is_comparison = name == "arith.cmpi" and isinstance(op.operands[0].type, IndexType)
        if is_comparison and (node := self._read_comparison(op, *operands)):
            return node
        if is_scalar_op(op):
            return nodes("scalar", _make_scalar_data(op), *operands)
        if name in _AFFINE_FOLDS:
            indexing: Any = op.properties["map"]
            results = _evaluate_affine_map(
                indexing.data, operands, nodes.make_constant, self._make_arithmetic_node
            )
            return reduce(partial(nodes.make_binary, _AFFINE_FOLDS[name]), results)
        if name == "tensor.dim" and operands[1].kind == "number" and get_shape(op.operands[0]):
            return self._make_extent_node(op.operands[0], operands[1].data)
        if not operands or not isinstance(op.operands[0].type, MemRefType):
            return None
        if name == "memref.dim":
            return nodes("dim", None, *operands)
        if name in _VIEW_OPS and isinstance(op.results[0].type, MemRefType):
            return self._read_view(op, _VIEW_OPS[name], operands[0])
        return None

    def _read_comparison(self, op: Operation, a: Node, b: Node) -> Node | None:
        """Returns the `arith.cmpi` `op` in terms of `equal` and `less` nodes, or None if it is
        unsigned.
        """
        nodes, predicate = self.nodes, op.properties["predicate"]
        assert isinstance(predicate, IntegerAttr)
        name = arith.CMPI_COMPARISON_OPERATIONS[predicate.value.data]
        if name.startswith("u"):
            return None
        test = nodes.make_binary(
            "equal" if name in ("eq", "ne") else "less",
            *((b, a) if name in ("sgt", "sle") else (a, b)),
        )
        return (
            nodes.make_binary("sub", nodes.make_constant(1), test)
            if name in ("ne", "sge", "sle")
            else test
        )

    def _make_arithmetic_node(self, operator: str, a: Node, b: Node) -> Node:
        binary = self.nodes.make_binary
        if operator == "mod":
            return binary("sub", a, binary("mul", binary("floordiv", a, b), b))
        return binary(operator, a, b)

    def _read_view(self, op: Operation, kind: str, source: Node) -> Node:
        result, axes, lists = op.results[0], (), []
        if kind == "subview":
            lists = get_slice_parameters(op)
            axes = tuple(get_kept_axes(op))
        elif kind != "cast":
            lists = get_mixed_lists(op, "static_output_shape") if kind == "expand_shape" else []
            axes = tuple(map(tuple, get_reassociation(op)))
        parameters = (
            self.nodes.make_constant(entry) if isinstance(entry, int) else self._values[entry]
            for entries in lists
            for entry in entries
        )
        return self.nodes(kind, ViewData(result, axes, get_shape(result)), source, *parameters)

    def _read_pure_op(self, op: Operation) -> None:
        """Gives each result of the side-effect-free `op` an opaque node that depends on the op's
        inputs.
        """
        nested_ops = walk_ops(op)
        local_owners = {
            *nested_ops,
            *(b for nested_op in nested_ops for region in nested_op.regions for b in region.blocks),
        }
        inputs = [
            self._get_node(v, op)
            for nested_op in nested_ops
            for v in nested_op.operands
            if v.owner not in local_owners
        ]
        signature = tuple(map(_compute_signature, nested_ops))
        for result in op.results:
            if not is_integer(result.type):
                node = self._make_unknown_node(result, signature, inputs)
            elif op.name in ("tensor.extract", "memref.extract_strided_metadata"):
                node = self.nodes(
                    "first", None, self._make_unknown_node(result, signature, ()), *inputs
                )
            else:
                node = self.nodes("opaque", (result.index, signature, result.type), *inputs)
            self._values[result] = node

    def _read_new_control_flow(
        self, op: Operation, operands: list[Node], original_block: Block
    ) -> Step | None:
        """Returns a `Guard` or a `Loop` if `op` is a simple `scf.if` or `scf.for` that the pass
        created.
        """
        blocks = [block for region in op.regions for block in region.blocks]
        if self._old_blocks is None or not self._old_blocks.isdisjoint(blocks):
            return None
        if op.results or op.attributes or op.properties.keys() - {"operandSegmentSizes"}:
            return None
        if op.name == "scf.if":
            then, otherwise = (*(self._read_block(block, original_block) for block in blocks), [])[
                :2
            ]
            return Guard(operands[0], then, otherwise)
        if op.name != "scf.for" or op.parent is not original_block:
            return None
        induction_variable = self._values[blocks[0].args[0]] = self.nodes("counter")
        loop = Loop(
            op, induction_variable, tuple(operands), self._read_block(blocks[0], original_block)
        )
        del self._values[blocks[0].args[0]]
        return loop

    def _read_effect(self, op: Operation, operands: list[Node], original_block: Block) -> Effect:
        if op.name == "func.return":
            self._record_buffer_uses(operands, original_block)
        else:
            self._escaping += operands
        self._read_regions(op)
        for result in op.results:
            self._values[result] = self._make_unknown_node(result, None, ())
        blocks = tuple(tuple(region.blocks) for region in op.regions)
        return Effect(op, (_compute_signature(op), blocks, tuple(op.successors)), tuple(operands))

    def _read_statement(self, op: Operation, operands: list[Node]) -> Statement | None:
        """Returns `op` as a `Statement` if it is a copy or a linalg op of a supported form, or else
        None.
        """
        nodes = self.nodes
        if op.name == "memref.copy" and all(isinstance(t, MemRefType) for t in op.operand_types):
            loop_count = len(get_shape(op.operands[0]))
            maps, declared = (forms.make_identity_forms(loop_count),) * 2, ()
            body = [nodes("element", 0)], []
        elif op.regions and (nest := as_structured(op)) and nest.outputs:
            loop_count, declared = len(nest.reductions), nest.reductions
            maps = tuple(map(_convert_affine_map, nest.maps))
            arguments = [
                nodes("element", index) if type(value.type) is MemRefType else node
                for index, (value, node) in enumerate(zip(get_operands(op), operands))
            ]
            scalars = (m == () for m, node in zip(maps, arguments) if node.kind != "element")
            body = self._read_body(nest.body, arguments) if all(scalars) else None
        else:
            return None
        if body is None or not _are_supported_maps(maps, len(body[0]), loop_count):
            return None
        used = walk_nodes([*body[0], *body[1]])
        reads = [
            leaf.data if leaf.kind == "element" else leaf.operands[0]
            for leaf in used
            if leaf.kind in ("element", "load")
        ]
        if self._old_blocks is None:
            # Passes copy an op's location to the ops derived from it, so a unique location object
            # identifies the origin.
            op.location = copy(op.location)
            self._retained_locations.append(op.location)
        return Statement(
            op,
            id(op.location),
            tuple(operands),
            maps,
            loop_count,
            frozenset(range(loop_count)) - {form.terms[0][0] for form in maps[-1] if form.terms},
            frozenset(loop for loop, reduces in enumerate(declared) if reduces),
            tuple(body[0]),
            tuple(dict.fromkeys(body[1])),
            tuple(dict.fromkeys(reads)),
        )

    def _read_body(
        self, body: Block, arguments: list[Node]
    ) -> tuple[list[Node], list[Node]] | None:
        """Returns the nodes that `body` yields and those that it asserts, or None if it has an
        unsupported op.
        """
        nodes, assertions = self.nodes, []
        node_by_value: dict[SSAValue, Node] = dict(zip(body.args, arguments))
        for op in body.ops:
            operands = [
                node_by_value.get(value) or self._get_node(value, op) for value in get_operands(op)
            ]
            if op is body.last_op:
                return operands, assertions
            if op.name == "cf.assert":
                assertions.append(nodes("assert", _compute_signature(op), *operands))
                continue
            if op.name == "linalg.index":
                loop: Any = op.properties["dim"]
                node = nodes("loop", loop.value.data)
            elif op.name == "memref.load":
                node = None if operands[0].varies_by_element else nodes("load", None, *operands)
            elif get_dialect_name(op) in ("arith", "math", "affine") and len(op.results) == 1:
                node = self._read_scalar_or_view(op, operands)
                if node is None and get_dialect_name(op) != "affine":
                    node = nodes("opaque", (0, _compute_signature(op), None), *operands)
                    self._escaping += operands
            else:
                node = None
            if node is None:
                return None
            node_by_value[op.results[0]] = node
        return None


@cache_by_signature
def _make_scalar_data(op: Operation) -> ScalarData:
    signature = frozenset([_compute_signature(op)])  # unlike a tuple, a frozenset caches its hash
    return ScalarData(signature, ScalarOpSpec.from_op(op), _is_negative_zero(op))


def _is_negative_zero(op: Operation) -> bool:
    value = op.properties.get("value")
    return isinstance(value, FloatAttr) and value.value.data.hex() == (-0.0).hex()


def _compute_signature(op: Operation) -> Hashable:
    """Returns a hashable key of the name, result types, attributes and properties of `op`."""
    return op.name, *op.result_types, frozenset((op.attributes | op.properties).items())


def _is_pure(op: Operation) -> bool:
    return all(
        (
            get_dialect_name(nested_op) in ("arith", "math", "tensor", "linalg")
            and bool(nested_op.results)
        )
        or nested_op.name in ("linalg.yield", "tensor.yield", "memref.get_global")
        or (not nested_op.regions and is_side_effect_free(nested_op))
        for nested_op in walk_ops(op)
    )


def _evaluate_affine_map[T](
    indexing: AffineMap,
    operands: Sequence[T],
    make_constant: Callable[[int], T],
    combine: Callable[[str, T, T], T],
) -> list[T]:
    """Evaluates `indexing` on `operands`, with `make_constant` and `combine` as the algebra."""

    def evaluate(expression: AffineExpr) -> T:
        match expression:
            case AffineDimExpr(position):
                return operands[position]
            case AffineSymExpr(position):
                return operands[indexing.num_dims + position]
            case AffineBinaryOpExpr(AffineBinaryOpKind.CeilDiv, lhs, rhs):
                a, b = evaluate(lhs), evaluate(rhs)
                return combine(
                    "floordiv", combine("add", a, combine("sub", b, make_constant(1))), b
                )
            case AffineBinaryOpExpr(kind, lhs, rhs):
                return combine(kind.name.lower(), evaluate(lhs), evaluate(rhs))
        assert isinstance(expression, AffineConstantExpr)
        return make_constant(expression.value)

    return [evaluate(expression) for expression in indexing.results]


@cache_by_identity
@lru_cache(maxsize=1024)
def _convert_affine_map(indexing: AffineMap) -> Any:
    """Returns the results of `indexing` as affine forms, or None if it is not affine in the loops
    alone.
    """
    if any(isinstance(e, AffineSymExpr) for result in indexing.results for e in result.dfs()):
        return None
    results = _evaluate_affine_map(
        indexing, forms.make_identity_forms(indexing.num_dims), AffineForm, forms.combine
    )
    return tuple(results) if all(map(forms.is_affine, results)) else None


@lru_cache(maxsize=1024)
def _are_supported_maps(maps: tuple[AffineForms, ...], output_count: int, loop_count: int) -> bool:
    """Returns whether `maps` are indexing maps that the validator supports.

    Each loop must index some axis directly, which gives its extent. The last `output_count` maps
    must all use the same loops, each once.
    """
    loops = set(forms.make_identity_forms(loop_count))
    if None in maps or not loops <= {form for indices in maps for form in indices}:
        return False
    output_loops = [[form for form in indices if form.terms] for indices in maps[-output_count:]]
    parallel_loops = set(output_loops[0])
    return parallel_loops <= loops and all(
        len(m) == len(parallel_loops) and set(m) == parallel_loops for m in output_loops
    )
