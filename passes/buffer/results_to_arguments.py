"""The `results-to-arguments` pass: makes the caller provide the buffers of a function's results."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects import func, memref
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    ArrayAttr,
    FunctionType,
    IntegerAttr,
    MemRefType,
    ModuleOp,
    NoneAttr,
    StringAttr,
    SymbolRefAttr,
    i64,
)
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from memplan.analysis.liveness.aliases import AliasGraph
from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.outline import (
    RESULT,
    RESULT_SHAPES,
    build_size_function,
    get_input_arguments,
)
from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.sizes.shapes import get_static_shape
from memplan.analysis.symbol_uses import find_symbol_uses
from memplan.analysis.symbols import CalleeResolver, walk_functions
from memplan.dialects.memory import DEFAULT_ALIGNMENT, INITIALISER
from memplan.dialects.traversal import walk_ops
from memplan.interfaces.behaviour import behaviour_of
from memplan.interfaces.control_flow import get_exit_terminators
from memplan.interfaces.view_like import RESHAPES, ViewKind, get_view_kind
from memplan.passes.builder import IRBuilder
from memplan.passes.functions import add_argument, create_unique_symbol_name
from memplan.passes.memref_types import can_cast, compute_dense_strides
from memplan.passes.shaped_ops import create_slice_op, get_shaped_type

_FULL_BUFFER_VIEWS = ViewKind.CAST, *RESHAPES

Shapes = dict[int, tuple[Size, ...]]
"""The shapes of the results that become arguments, by position."""


@dataclass(frozen=True)
class ResultsToArguments(ModulePass):
    """Turns memref results whose shapes follow from the arguments into trailing arguments."""

    name = "results-to-arguments"

    public: bool = False
    """Changes the signatures of public functions too."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        callees = CalleeResolver()
        calls: dict[func.FuncOp | None, list[func.CallOp]] = defaultdict(list)
        for inner in walk_ops(op):
            if isinstance(inner, func.CallOp):
                calls[callees.resolve(inner)].append(inner)
        referenced = {
            f
            for functions in find_symbol_uses(op, walk_ops(op), callees).values()
            for f in functions
        }
        for function in callees.sort_callees_first(list(walk_functions(op))):
            is_public = function.sym_visibility in (None, StringAttr("public"))
            if (self.public if is_public else calls[function]) and _can_change_signature(
                function, referenced
            ):
                _convert_function(function, calls[function], is_public, callees)


def _can_change_signature(function: func.FuncOp, referenced: set[func.FuncOp]) -> bool:
    """Returns whether `function` is a definition whose signature this pass may change.

    That excludes initializers, functions in `referenced`, and those with non-input arguments.
    """
    return not (
        function.is_declaration
        or INITIALISER in function.attributes
        or function in referenced
        or len(get_input_arguments(function)) < len(function.args)
    )


def _convert_function(
    function: func.FuncOp, calls: list[func.CallOp], is_public: bool, callees: CalleeResolver
) -> None:
    """Turns the eligible results of `function` into arguments, and updates its `calls`."""
    sizes, origins = Sizes(), _OriginAnalysis(function, callees)
    shapes = dict(_infer_result_shapes(function, sizes))
    if calls:
        unshared_indices = origins.find_unshared_results()
        shapes = {
            i: s
            for i, s in shapes.items()
            if i in unshared_indices and _can_cast_from_identity_layout(function, i, s)
        }
    if not shapes:
        return
    types = {
        index: _to_identity_layout(function.function_type.outputs.data[index]) for index in shapes
    }
    if is_public:
        _emit_result_shape_function(function, sizes, shapes)
    # All sizes are read before any op that they may be read from is replaced.
    call_buffers = [_allocate_result_buffers(call, sizes, shapes, types) for call in calls]
    producers = {i: _find_result_allocation(function, i, sizes, origins) for i in shapes}
    _add_result_arguments(function, sizes, types, producers)
    for call, buffers in zip(calls, call_buffers):
        _replace_call(call, buffers, sizes)


def _infer_result_shapes(
    function: func.FuncOp, sizes: Sizes
) -> Iterator[tuple[int, tuple[Size, ...]]]:
    """Yields the index and shape of each memref result whose shape the arguments determine."""
    for index, type in enumerate(function.function_type.outputs):
        if isinstance(type, MemRefType):
            shapes = list(
                dict.fromkeys(
                    sizes.infer_shape(return_op.operands[index])
                    for return_op in get_exit_terminators(function)
                )
            )
            if len(shapes) == 1 and all(map(sizes.is_argument_derived, shapes[0])):
                yield index, shapes[0]


def _to_identity_layout(type: Any) -> MemRefType:
    return MemRefType(type.element_type, type.shape, memory_space=type.memory_space)


def _can_cast_from_identity_layout(
    function: func.FuncOp, index: int, shape: tuple[Size, ...]
) -> bool:
    """Returns whether a contiguous buffer of `shape` can be cast to the type of result `index`."""
    type = function.function_type.outputs.data[index]
    return can_cast(_to_identity_layout(type), compute_dense_strides(shape), shape, type)


class _OriginAnalysis:
    """The allocations and arguments that a function's buffers may come from."""

    def __init__(self, function: func.FuncOp, callees: CalleeResolver) -> None:
        self._function = function
        self._aliases = AliasGraph(lambda value: True)
        captured: list[SSAValue] = []
        for op in walk_ops(function.body):
            behavior = behaviour_of(op)
            self._aliases.add((*behavior.aliases, *behavior.forwards))
            captured += behavior.captures
            if isinstance(op, func.CallOp):
                self._aliases.add(zip(op.results, op.results))  # they may also be globals
                captured += op.operands if _may_capture(callees.resolve(op), callees) else ()
        self.captured = self.find_origins(captured)

    def find_origins(self, values: list[SSAValue]) -> set[SSAValue]:
        """Returns the source buffers that any of `values` may alias."""
        sources = self._aliases.sources
        return {
            ancestor
            for ancestor in self._aliases.find_ancestors(values)
            if ancestor in sources.get(ancestor, [ancestor])
        }

    def find_unshared_results(self) -> list[int]:
        """Returns the indices of the results that are local allocations with no other reference."""
        columns = zip(*(return_op.operands for return_op in get_exit_terminators(self._function)))
        origins = [self.find_origins(list(column)) for column in columns]
        reference_counts = Counter(
            value for values in (*origins, self.captured) for value in values
        )
        return [
            index
            for index, values in enumerate(origins)
            if all(_is_allocation(value) and reference_counts[value] == 1 for value in values)
        ]


def _may_capture(callee: func.FuncOp | None, callees: CalleeResolver) -> bool:
    """Returns whether `callee`, or a function that it calls, has an op that captures a buffer."""
    functions = callees.sort_callees_first([callee] if callee else [])
    return any(
        behaviour_of(op).captures for function in functions for op in walk_ops(function.body)
    )


def _is_allocation(value: SSAValue) -> bool:
    return isinstance(value.owner, memref.AllocOp)


def _find_result_allocation(
    function: func.FuncOp, index: int, sizes: Sizes, origins: _OriginAnalysis
) -> SSAValue | None:
    """Returns the allocation that result `index` is, or is a cast or reshape of.

    Returns None unless it executes once per call and the caller's buffer can replace it.
    """
    return_op, *other_returns = get_exit_terminators(function)
    value = result = return_op.operands[index]
    while isinstance(value.owner, Operation) and get_view_kind(value.owner) in _FULL_BUFFER_VIEWS:
        value = value.owner.operands[0]
    if other_returns or not _is_allocation(value) or value in origins.captured:
        return None
    assert isinstance(value.owner, Operation)
    alignment = value.owner.properties.get("alignment")
    if isinstance(alignment, IntegerAttr) and alignment.value.data > DEFAULT_ALIGNMENT:
        return None  # The caller's buffer may be less aligned.
    executes_once = value.owner.parent in (function.body.first_block, return_op.parent)
    has_same_size = Size.from_product(sizes.infer_shape(value)) == Size.from_product(
        sizes.infer_shape(result)
    )
    return (
        value
        if executes_once and has_same_size and get_shaped_type(value).layout == NoneAttr()
        else None
    )


def _emit_result_shape_function(function: func.FuncOp, sizes: Sizes, shapes: Shapes) -> None:
    """Adds a function that computes the dynamic sizes in `shapes`, and links it from `function`."""
    results = get_exit_terminators(function)[0].operands
    pairs = (
        pair for i, shape in shapes.items() for pair in zip(get_static_shape(results[i]), shape)
    )
    dynamic = [size for static, size in pairs if static == DYNAMIC_INDEX]
    if dynamic:
        name = create_unique_symbol_name(function, f"{function.sym_name.data}_result_shapes")
        Rewriter.insert_op(
            build_size_function(function, sizes, dynamic, name), InsertPoint.after(function)
        )
        function.attributes[RESULT_SHAPES] = SymbolRefAttr(name)


def _allocate_result_buffers(
    call: func.CallOp, sizes: Sizes, shapes: Shapes, types: dict[int, MemRefType]
) -> dict[int, SSAValue]:
    """Allocates a buffer before `call` for each result in `shapes`, and returns them by index."""
    builder = IRBuilder.before(call, sizes)
    return {
        i: builder.allocate(
            types[i], [sizes.translate_to_caller(size, call) for size in shape], call.results[i]
        )
        for i, shape in shapes.items()
    }


def _replace_call(call: func.CallOp, buffers: dict[int, SSAValue], sizes: Sizes) -> None:
    """Replaces `call` with one that passes `buffers` as arguments instead of returning them."""
    builder = IRBuilder.before(call, sizes)
    types = [result.type for result in call.results if result.index not in buffers]
    new_call = builder.insert(func.CallOp(call.callee, [*call.operands, *buffers.values()], types))
    new_call.attributes.update(call.attributes)
    returned = iter(new_call.results)
    results = [
        builder.cast(buffers[r.index], r.type) if r.index in buffers else next(returned)
        for r in call.results
    ]
    Rewriter.replace_op(call, [], results)


def _add_result_arguments(
    function: func.FuncOp,
    sizes: Sizes,
    types: dict[int, MemRefType],
    producers: dict[int, SSAValue | None],
) -> None:
    """Replaces the results of `function` whose indices are in `types` with trailing arguments.

    An argument replaces the result's allocation in `producers`. A result without one is copied.
    """
    entry = function.body.blocks[0]
    replacements: dict[SSAValue, SSAValue] = {}
    for index, type in types.items():
        argument = add_argument(function, type, {RESULT: IntegerAttr(index, i64)})
        argument.name_hint = get_exit_terminators(function)[0].operands[index].name_hint or "result"
        if (producer := producers[index]) is not None and producer not in replacements:
            replacements[producer] = _reinterpret_as_allocation(producer, argument, sizes)
            continue
        for return_op in get_exit_terminators(function):
            IRBuilder.before(return_op, sizes).copy(return_op.operands[index], argument)
    for return_op in get_exit_terminators(function):
        removed_results = [return_op.operands[index] for index in types]
        return_op.set_operands(
            [value for i, value in enumerate(return_op.operands) if i not in types]
        )
        for value in dict.fromkeys(removed_results):
            _erase_unused_reshapes(value)
    for allocation, value in replacements.items():
        assert isinstance(allocation.owner, Operation)
        Rewriter.replace_op(allocation.owner, [], [value])
    kept_indices = [i for i in range(len(function.function_type.outputs)) if i not in types]
    function.function_type = FunctionType.from_lists(
        entry.arg_types, [function.function_type.outputs.data[i] for i in kept_indices]
    )
    if function.res_attrs is not None:
        remaining = [function.res_attrs.data[i] for i in kept_indices]
        function.res_attrs = ArrayAttr(remaining) if remaining else None


def _reinterpret_as_allocation(allocation: SSAValue, argument: SSAValue, sizes: Sizes) -> SSAValue:
    """Returns `argument` viewed with the type and shape of `allocation`.

    Dynamic sizes are set explicitly, so that nothing in the function depends on those of
    `argument`.
    """
    type = get_shaped_type(allocation)
    if type == argument.type and DYNAMIC_INDEX not in type.get_shape():
        return argument
    assert isinstance(allocation.owner, Operation)
    builder, shape = IRBuilder.before(allocation.owner, sizes), sizes.infer_shape(allocation)
    static = [DYNAMIC_INDEX if stride is None else stride for stride in type.get_strides()]
    offsets_sizes_strides = [
        [0],
        builder.materialize_mixed(shape, type.get_shape()),
        builder.materialize_mixed(compute_dense_strides(shape), static),
    ]
    return builder.insert_value(
        create_slice_op(memref.ReinterpretCastOp, [argument], offsets_sizes_strides, type),
        allocation,
    )


def _erase_unused_reshapes(value: SSAValue) -> None:
    """Erases the chain of unused casts and reshapes that ends in `value`."""
    op = value.owner
    while (
        isinstance(op, Operation)
        and get_view_kind(op) in _FULL_BUFFER_VIEWS
        and op.parent
        and not op.results[0].uses
    ):
        source = op.operands[0]
        Rewriter.erase_op(op)
        op = source.owner
