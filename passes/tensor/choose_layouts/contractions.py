"""Layout selection for a contraction, which makes its operands contiguous along the vector loop."""

from itertools import takewhile
from math import inf

from xdsl.ir import Operation

from memplan.analysis.nests.expressions import (
    Expression,
    Read,
    collect_expression_loops,
)
from memplan.analysis.nests.nest import Nest
from memplan.analysis.nests.precision import select_inner_kernel
from memplan.analysis.nests.views import find_view_root
from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.locations import get_layer
from memplan.dialects.values import get_element_type
from memplan.interfaces.footprint import element_bytes
from memplan.passes.tensor.choose_layouts.dot_products import choose_dot_product_layout
from memplan.passes.tensor.choose_layouts.operands import (
    Layout,
    can_use_panels,
    find_largest_access,
    is_contiguous,
    is_packable,
    pack_into_panels,
    sort_loops_by_stride,
)
from memplan.passes.tensor.rewriter import TensorRewriter, get_parallel_loops
from memplan.passes.tensor.tied_weights import WeightReplacement
from memplan.target import Target
from memplan.target.cost_model import (
    TRANSPOSING_INSTRUCTIONS,
    VectorLoop,
    choose_panel_width,
    choose_vector_loop,
    has_cache_conflicts,
    is_packing_profitable,
)

_PACKED_LOAD_COST = 0.9
"""The relative cost of a load from a packed panel, which streams best from memory."""


def choose_contraction_layout(
    target: Target,
    rewriter: TensorRewriter,
    nest: Nest[Size],
    replacements: list[WeightReplacement],
    pack_activations: bool,
) -> Layout:
    """Returns the layout of the contraction `nest`, emitting any copies of its operands.

    Each weight tensor that is packed into panels is recorded in `replacements`.
    """
    if layout := choose_dot_product_layout(target, rewriter, nest):
        return layout
    kernel, loops = select_inner_kernel(target, nest), get_parallel_loops(nest)
    candidates = (*reversed(loops), *nest.reductions)
    vector_loop = choose_vector_loop(
        kernel, {n: _estimate_vector_loop_cost(rewriter, nest, n) for n in candidates}
    )
    if vector_loop in nest.reductions:
        return Layout(_pack_for_reduction_vectorization(rewriter, nest, vector_loop), loops)
    broadcast_factors = [
        factor for factor in nest.factors if vector_loop not in collect_expression_loops(factor)
    ]
    leading_read = find_largest_access(rewriter, nest, *(broadcast_factors or nest.factors))
    order = [
        *sort_loops_by_stride(leading_read, [loop for loop in loops if loop != vector_loop]),
        vector_loop,
    ]
    reduction_order = sort_loops_by_stride(leading_read, nest.reductions)
    panel_columns = (
        choose_panel_width(kernel, rewriter.estimate(nest.extents[vector_loop]))
        if broadcast_factors
        else None
    )

    def make_contiguous(node: Expression) -> Expression:
        if not isinstance(node, Read) or vector_loop not in collect_expression_loops(node):
            return node
        is_constant = is_packable(rewriter, nest, node)
        outer = [loop for loop in order[:-1] if loop in collect_expression_loops(node)]
        inner = [loop for loop in reduction_order if loop in collect_expression_loops(node)]
        if (
            pack_activations
            and panel_columns
            and not is_constant
            and _is_runtime_packing_profitable(rewriter, nest, node, vector_loop, panel_columns)
        ):
            return pack_into_panels(
                rewriter, nest, node, vector_loop, outer, [*inner, vector_loop], panel_columns
            )
        if not is_constant and (
            is_contiguous(node, vector_loop) or not rewriter.is_copyable(nest, node)
        ):
            return node
        if (
            is_constant
            and panel_columns
            and rewriter.estimate(nest.extents[vector_loop]) > panel_columns
        ):
            packed = pack_into_panels(
                rewriter, nest, node, vector_loop, outer, [*inner, vector_loop], panel_columns
            )
            replacements.append(WeightReplacement(nest, node, packed))
            return packed
        # Attribute the copy to the model layer that produced its source.
        origin, defining_op = rewriter.origin, find_view_root(node.source).owner
        rewriter.origin = (
            defining_op if isinstance(defining_op, Operation) and get_layer(defining_op) else origin
        )
        loops, element = [*outer, *inner, vector_loop], get_element_type(node.source)
        copy, rewriter.origin = (
            rewriter.materialize_expression(node, loops, nest.extents, element),
            origin,
        )
        return copy

    return Layout(nest.rewrite_expressions(make_contiguous), order)


def _is_runtime_packing_profitable(
    rewriter: TensorRewriter, nest: Nest[Size], read: Read, vector_loop: int, panel_columns: int
) -> bool:
    """Returns whether it pays to pack the non-constant `read` into panels on every call."""
    element_size = element_bytes(get_element_type(read.source)) or 1
    row_bytes, panel_bytes = (
        rewriter.estimate(nest.extents[vector_loop]) * element_size,
        panel_columns * element_size,
    )
    if (
        row_bytes % panel_bytes
        or row_bytes == panel_bytes
        or not can_use_panels(rewriter, nest, read)
    ):
        return False
    if not is_contiguous(read, vector_loop):  # it is copied in any case
        return has_cache_conflicts(row_bytes, panel_bytes)
    axes = zip(reversed(read.indices), reversed(rewriter.sizes.infer_shape(read.source)))
    inner_axes = takewhile(lambda axis: axis[0].loops.isdisjoint(nest.reductions), axes)
    pitch = rewriter.estimate(*(size for _, size in inner_axes)) * element_size
    row_count = rewriter.estimate_iterations(nest) // rewriter.estimate_iterations(nest, read)
    term_count = rewriter.estimate(*(nest.extents[loop] for loop in nest.reductions))
    return is_packing_profitable(row_count, term_count, pitch, panel_bytes)


def _pack_for_reduction_vectorization(
    rewriter: TensorRewriter, nest: Nest[Size], vector_loop: int
) -> Nest[Size]:
    """Returns `nest` with its weights ordered like the factor that is contiguous along
    `vector_loop`.

    `vector_loop` is a reduction loop, chosen when there are too few results to fill a vector.
    """
    contiguous_reads = [read for read in nest.reads if is_contiguous(read, vector_loop)]
    reduction_order = sort_loops_by_stride(
        find_largest_access(rewriter, nest, *contiguous_reads), nest.reductions
    )
    order = [
        *get_parallel_loops(nest),
        *(loop for loop in reduction_order if loop != vector_loop),
        vector_loop,
    ]

    def pack_read(node: Expression) -> Expression:
        if (
            not isinstance(node, Read)
            or node in contiguous_reads
            or vector_loop not in collect_expression_loops(node)
        ):
            return node
        axes = [loop for loop in order if loop in collect_expression_loops(node)]
        return rewriter.materialize_expression(
            node, axes, nest.extents, get_element_type(node.source)
        )

    return nest.rewrite_expressions(pack_read)


def _estimate_vector_loop_cost(rewriter: TensorRewriter, nest: Nest[Size], loop: int) -> VectorLoop:
    """Estimates the loads and copies needed to vectorize `loop`.

    A broadcast factor is not counted, because it is loaded once per row of a tile.
    """
    extent, iteration_count = (
        rewriter.estimate(nest.extents[loop]),
        rewriter.estimate_iterations(nest),
    )
    varying_reads = [read for read in nest.reads if loop in collect_expression_loops(read)]
    if loop in nest.reductions:
        result_count = rewriter.estimate(
            *(nest.extents[parallel_loop] for parallel_loop in get_parallel_loops(nest))
        )
        is_all_contiguous = all(
            is_contiguous(r, loop) or is_packable(rewriter, nest, r) for r in varying_reads
        )
        return VectorLoop(
            extent, 2 * iteration_count if is_all_contiguous else inf, lane_sums=result_count
        )
    loads, copied_elements = (
        iteration_count * sum(loop in collect_expression_loops(factor) for factor in nest.factors),
        0,
    )
    for read in varying_reads:
        if is_packable(rewriter, nest, read):
            loads *= _PACKED_LOAD_COST
        elif not is_contiguous(read, loop):
            copied_elements += rewriter.estimate_iterations(
                nest, read if rewriter.is_copyable(nest, read) else None
            )
    return VectorLoop(extent, loads, preparation=copied_elements * TRANSPOSING_INSTRUCTIONS)
