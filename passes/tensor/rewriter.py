"""The rewrite driver of the tensor passes, and a rewriter that reads through views and copies."""

from collections.abc import Callable, Hashable, Sequence
from typing import cast

from xdsl.dialects import bufferization, func, tensor
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    DenseIntOrFPElementsAttr,
    ModuleOp,
)
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Block, Operation, SSAValue

from memplan.analysis.nests.expressions import (
    Apply,
    CapturedValue,
    Expression,
    Gather,
    IndexValue,
    Read,
    can_express_reads,
    collect_expression_loops,
    get_expression_type,
    make_literal,
    rewrite,
    substitute_loops,
    walk,
    walk_indices,
)
from memplan.analysis.nests.indices import Index, make_identity_indices
from memplan.analysis.nests.nest import Nest, Output
from memplan.analysis.nests.views import is_view
from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.symbols import collect_function_definitions
from memplan.dialects.traversal import get_operands, walk_ops
from memplan.dialects.values import get_element_type, get_shape, is_tensor
from memplan.interfaces.view_like import ViewKind, get_view_kind
from memplan.passes.cleanup import run_cse_and_dce, walk_code_blocks
from memplan.passes.nest_rewriter import NestRewriter
from memplan.passes.nest_writer import emit_nest
from memplan.passes.tensor.constants import ConstantAnalysis

FORWARDS, BACKWARDS = 1, -1

_MAX_ROUNDS = 8
_MIN_EXPANSION = 4

_MAX_REMATERIALIZED_COST = 2
"""An op that reads no memory and costs at most this per element is recomputed at each read."""


Visitor = Callable[["TensorRewriter", Operation], None]


def rewrite_to_fixpoint(
    module: ModuleOp, *visitors: tuple[Visitor, int], rounds: int = _MAX_ROUNDS
) -> bool:
    """Runs each of `visitors` in its direction, repeating up to `rounds` times while ops are
    erased.

    A visitor is called on each op that has a tensor result and has not been erased. Returns whether
    the module changed.
    """
    changed = False
    for function in collect_rewritable_functions(module):
        rewriter = TensorRewriter()
        for _ in range(rounds):
            erased_before = rewriter.erased_count
            for visit, direction in visitors:
                # a tensor cached by the previous visitor may not dominate a new use
                rewriter.tensor_cache.clear()
                for block in walk_code_blocks(function):
                    for op in list(block.ops)[::direction]:
                        if op.parent and any(map(is_tensor, op.results)):
                            rewriter.visit(op)
                            visit(rewriter, op)
            if rewriter.erased_count == erased_before:
                break
            changed = True
            if rewriter.has_seen_dynamic_size:  # erasing ops may have made more sizes inferable
                run_cse_and_dce(function)
                rewriter = TensorRewriter()
        run_cse_and_dce(function)
    return changed


def collect_rewritable_functions(module: ModuleOp) -> list[func.FuncOp]:
    """Returns the function definitions that assign no tensor to an explicit memory space.

    In the others, the user has chosen which tensors exist.
    """
    return [
        function
        for function in collect_function_definitions(module)
        if not _uses_explicit_memory_space(function)
    ]


def _uses_explicit_memory_space(function: func.FuncOp) -> bool:
    allocations = (op for op in walk_ops(function) if type(op) is bufferization.AllocTensorOp)
    return any(op.get_attr_or_prop("memory_space") is not None for op in allocations)


def substitute_result_indices(
    nest: Nest[Size], indices: Sequence[Index], *roots: Expression
) -> list[Expression]:
    """Returns `roots`, expressions of the elementwise `nest`, for its result at `indices`."""
    loops = {output_index.loop: index for output_index, index in zip(nest.output.indices, indices)}
    old_loops = [loops[loop] for loop in range(len(nest.extents))]
    return rewrite(roots, lambda node: substitute_loops(node, old_loops))


def get_parallel_loops(nest: Nest[Size]) -> list[int]:
    """Returns the loops that index the result of `nest`, in the order of the result's axes."""
    return [index.loop for index in nest.output.indices if index.loop is not None]


class TensorRewriter(NestRewriter):
    """A `NestRewriter` that simplifies reads of tensors and materializes expressions as tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.constants = ConstantAnalysis(self)
        self.has_seen_dynamic_size = False
        self.tensor_cache: dict[Hashable, SSAValue] = {}

    def lift(self, op: Operation) -> Nest[Size] | None:
        """Returns the nest of `op`, with reads of unit-stride slices redirected to the sliced
        tensor.

        Writing the nest recreates the slices.
        """

        def bypass_slice(node: Expression) -> Expression:
            if isinstance(node, Read) and get_view_kind(node.source.owner) is ViewKind.SLICE:
                view_source = self.resolve_view_access(node.source, node.indices)
                if view_source and [i.terms for i in view_source[1]] == [
                    i.terms for i in node.indices
                ]:
                    return Read(*view_source)
            return node

        nest = super().lift(op)
        operands = get_operands(op)
        self.has_seen_dynamic_size |= any([DYNAMIC_INDEX in get_shape(value) for value in operands])
        has_slice_operand = ViewKind.SLICE in [get_view_kind(value.owner) for value in operands]
        return nest.rewrite_expressions(bypass_slice) if nest and has_slice_operand else nest

    def find_elementwise_producer(self, value: SSAValue) -> Nest[Size] | None:
        """Returns the nest that defines `value`, if it is elementwise and overwrites its
        destination.
        """
        nest = self.get_nest(value.owner)
        return nest if nest and nest.elementwise and self.overwrites_destination(nest) else None

    def writes_all_elements(self, nest: Nest[Size]) -> bool:
        return all(
            index.varies or size == 1
            for output in nest.outputs
            for index, size in zip(output.indices, self.sizes.infer_shape(output.destination))
        )

    def overwrites_destination(self, nest: Nest[Size]) -> bool:
        """Returns whether `nest` writes every element of its outputs without reading the old
        values.
        """
        return (
            not nest.reductions and not nest.reads_accumulator() and self.writes_all_elements(nest)
        )

    def can_change_layout(self, nest: Nest[Size]) -> bool:
        """Returns whether `nest` may write a new destination with another layout.

        It must write all of a single output, which is neither a slice nor a loop-carried tensor.
        """
        destination = nest.output.destination
        while isinstance(destination.owner, Operation) and is_view(destination.owner):
            if get_view_kind(destination.owner) is ViewKind.SLICE:
                return False
            destination = destination.owner.operands[0]
        in_loop = isinstance(destination.owner, Block) and not isinstance(
            destination.owner.parent_op(), FuncOp
        )
        return not in_loop and len(nest.outputs) == 1 and self.writes_all_elements(nest)

    def resolve_read(self, expression: Expression) -> Expression:
        """Follows a read or gather through views, copies and fills, and returns the final
        expression.
        """
        if isinstance(expression, Gather):
            return self._resolve_gather(expression)
        while isinstance(expression, Read) and (step := self._resolve_once(expression)):
            expression = step
        return expression

    def _resolve_once(self, read: Read) -> Expression | None:
        """Follows `read` through its source's defining op, or returns None if it cannot."""
        if view_source := self.resolve_view_access(read.source, read.indices):
            return Read(*view_source)
        owner = read.source.owner
        if type(owner) is Block:
            return None
        owner = cast("Operation", owner)
        attribute = owner.properties.get("value")
        if type(attribute) is DenseIntOrFPElementsAttr and _is_splat(attribute):
            return make_literal(next(iter(attribute.iter_attrs())))
        if type(owner) in (tensor.SplatOp, tensor.FromElementsOp):
            scalars = owner.operands[:1] if type(owner) is tensor.SplatOp else owner.operands
            return CapturedValue(scalars[0]) if len(set(scalars)) == 1 else None
        nest = self.find_elementwise_producer(read.source)
        if nest is None or nest.checks:
            return None
        is_cheap = not nest.reads and not nest.gathers and nest.cost <= _MAX_REMATERIALIZED_COST
        has_division = any(index.divisions for index in walk_indices(nest.output.value))
        if (nest.copied_read or is_cheap) and not has_division:
            (value,) = substitute_result_indices(nest, read.indices, nest.output.value)
            return value if can_express_reads(value) else None
        return None

    def _resolve_gather(self, gather: Gather) -> Gather:
        """Follows `gather` only through axis permutations, which preserve each index's bounds
        check.
        """
        shape, best = self.sizes.infer_shape(gather.source), gather
        # Maps (index, size) of a source axis to its gather index. A unit axis may also be indexed
        # by 0.
        gather_indices = {
            (Index.from_loop(axis), size): gather.indices[axis] for axis, size in enumerate(shape)
        }
        unit_axis_indices = {(Index(), Size.from_value(1)): IndexValue(Index())}
        required_axes = {
            key
            for key, index in gather_indices.items()
            if key[1] != 1 or index is not IndexValue(Index())
        }
        read = Read(gather.source, make_identity_indices(len(shape)))
        while isinstance(step := self._resolve_once(read), Read):
            read, axes = step, list(zip(step.indices, self.sizes.infer_shape(step.source)))
            if required_axes <= set(axes) <= gather_indices.keys() | unit_axis_indices.keys():
                best = Gather(
                    read.source,
                    tuple({**gather_indices, **unit_axis_indices}[axis] for axis in axes),
                )
        return best

    def materialize_expression(
        self, value: Expression, loops: Sequence[int], extents: Sequence[Size], element: Attribute
    ) -> Read:
        """Stores `value` in a tensor with an axis for each of `loops`, and returns a read of it."""
        axes = make_identity_indices(len(loops))
        loop_mapping = dict(zip(loops, axes))
        value = rewrite([value], lambda node: substitute_loops(node, loop_mapping))[0]
        shape = tuple(extents[loop] for loop in loops)
        return Read(
            self.materialize_tensor(value, shape, element), tuple(map(Index.from_loop, loops))
        )

    def materialize_with_check(
        self, value: Expression, check: Expression, extents: Sequence[Size]
    ) -> Read:
        """Like `materialize_expression` over the loops of `value`, in an op that also asserts
        `check`.
        """
        loops = sorted(collect_expression_loops(value))
        axes, shape = make_identity_indices(len(loops)), tuple(extents[loop] for loop in loops)
        loop_mapping = dict(zip(loops, axes))
        value, check = rewrite([value, check], lambda node: substitute_loops(node, loop_mapping))
        output = Output(self.create_empty(shape, get_expression_type(value)), axes, value)
        result = emit_nest(self, Nest(shape, (output,), (check,))).results[0]
        return Read(result, tuple(map(Index.from_loop, loops)))

    def emit_reduction(self, accumulator: Read, extents: Sequence[Size], value: Expression) -> Read:
        """Emits a reduction into `accumulator`, and returns a read of the result.

        `value` is the updated accumulator in each iteration of the loops with `extents`.
        """
        nest = Nest(tuple(extents), (Output(accumulator.source, accumulator.indices, value),))
        return Read(emit_nest(self, nest).results[0], accumulator.indices)

    def materialize_tensor(
        self, value: Expression, shape: tuple[Size, ...], element: Attribute
    ) -> SSAValue:
        """Returns a tensor of `shape` that holds `value`, where loop `i` indexes axis `i`."""
        axes = make_identity_indices(len(shape))
        if isinstance(value, Read) and (value.indices, self.sizes.infer_shape(value.source)) == (
            axes,
            shape,
        ):
            return value.source
        key = self.current_op.parent, value, shape
        cached = self.tensor_cache.get(key)
        if cached is not None and cached.owner.parent is not None:
            return cached
        nest = Nest(shape, (Output(self.create_empty(shape, element), axes, value),))
        result = emit_nest(self, nest).results[0]
        if nest.reads and self.constants.is_stored(result) and not self.is_expanding(nest):
            self.tensor_cache[key] = result  # weights that several layers share are packed once
        return result

    def is_expanding(self, nest: Nest[Size]) -> bool:
        """Returns whether the result of `nest` is at least `_MIN_EXPANSION` times as large as its
        inputs.
        """
        input_bytes = sum(
            self.estimate_bytes(access.source) for access in (*nest.reads, *nest.gathers)
        )
        return _MIN_EXPANSION * input_bytes <= self.estimate_bytes(nest.output.destination)

    def is_constant(self, expression: Expression) -> bool:
        """Returns whether `expression` depends only on literals and precomputed tensors."""
        return all(
            self.constants.is_stored(node.source)
            if isinstance(node, Read)
            else isinstance(node, Apply)
            for node in walk(expression)
        )

    def get_initial_value(self, nest: Nest[Size]) -> Expression:
        """Returns the initial value of the output of `nest`, as an expression over its loops."""
        read = Read(nest.output.destination, nest.output.indices)
        is_single_use = read.source.has_one_use()
        initial = self.resolve_read(read)
        if not is_single_use or not isinstance(initial, Read) or not initial.source.has_one_use():
            return initial
        producer = self.find_elementwise_producer(initial.source)
        if producer is None or producer.checks or self.constants.is_stored(initial.source):
            return initial
        (value,) = substitute_result_indices(producer, initial.indices, producer.output.value)
        return value if can_express_reads(value) else initial

    def with_output_axes(
        self, nest: Nest[Size], loops: Sequence[int], initial: Expression | None
    ) -> Nest[Size]:
        """Returns `nest` with a new destination whose axes are `loops`, set to `initial` unless
        None.
        """
        element = get_element_type(nest.output.destination)
        if initial is None:
            destination = self.create_empty([nest.extents[loop] for loop in loops], element)
        else:
            destination = self.materialize_expression(initial, loops, nest.extents, element).source
        return nest.with_output(destination=destination, indices=tuple(map(Index.from_loop, loops)))

    def is_copyable(self, nest: Nest[Size], read: Read) -> bool:
        """Returns whether a copy of `read` with one axis per loop is no larger than its source.

        The copy of a sliding window is larger.
        """
        return self.estimate_iterations(nest, read) <= self.estimate(
            *self.sizes.infer_shape(read.source)
        )

    def estimate_iterations(self, nest: Nest[Size], expression: Expression | None = None) -> int:
        """Estimates the iteration count of the loops that `expression` uses, or of all loops."""
        loops = (
            range(len(nest.extents)) if expression is None else collect_expression_loops(expression)
        )
        return self.estimate(*(nest.extents[loop] for loop in loops))


def _is_splat(dense: DenseIntOrFPElementsAttr) -> bool:
    """Returns whether `dense` is non-empty and all its elements are bit-identical."""
    data, count = dense.data.data, len(dense)
    width = len(data) // count if count else 0
    return (
        width > 0
        and data[width : 2 * width] in (b"", data[:width])
        and data == data[:width] * count
    )
