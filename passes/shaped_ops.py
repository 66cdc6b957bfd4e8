"""Builders for reshape and slice ops, on tensors and on memrefs."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from operator import mul
from typing import Any

from xdsl.dialects import memref, tensor
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    ArrayAttr,
    IntegerAttr,
    MemRefType,
    TensorType,
    i32,
    i64,
)
from xdsl.dialects.utils import split_dynamic_index_list
from xdsl.ir import Attribute, Operation, SSAValue

from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.arrays import create_dense_array
from memplan.interfaces.shapes import IntOrValue

Groups = Sequence[Sequence[int]]
Extent = int | Size | SSAValue


def get_shaped_type(value: SSAValue) -> Any:
    """Returns the type of the shaped `value` as `Any`, so that callers need no cast."""
    return value.type


@lru_cache(maxsize=1024)
def create_shaped_type(type_class: Any, element_type: Attribute, *shape: int) -> Any:
    """Creates a tensor or memref type. It is cached, because xDSL verifies each new type."""
    return type_class(element_type, shape)


create_memref_type = lru_cache(maxsize=1024)(MemRefType)


def to_static_shape(extents: Sequence[Extent]) -> list[int]:
    """Returns the constant value of each of `extents`, or `DYNAMIC_INDEX` if it is dynamic or
    negative.
    """
    values = (extent.constant if isinstance(extent, Size) else extent for extent in extents)
    return [n if isinstance(n, int) and n >= 0 else DYNAMIC_INDEX for n in values]


def compute_collapsed_shape(shape: Sequence[int], groups: Groups) -> list[int]:
    """Returns the product of `shape` over each of `groups`, which is dynamic if any factor is."""
    group_sizes = ([shape[axis] for axis in group] for group in groups)
    return [
        DYNAMIC_INDEX if DYNAMIC_INDEX in p else Size.from_product(p).constant or 0
        for p in group_sizes
    ]


def create_collapse_shape(source: SSAValue, groups: Groups, type: Attribute) -> Operation:
    op_class = tensor.CollapseShapeOp if isinstance(type, TensorType) else memref.CollapseShapeOp
    return op_class.create(
        operands=[source], result_types=[type], properties=_create_reassociation_properties(groups)
    )


def create_expand_shape(
    source: SSAValue, groups: Groups, shape: Sequence[IntOrValue], type: Attribute
) -> Operation:
    op_class = tensor.ExpandShapeOp if isinstance(type, TensorType) else memref.ExpandShapeOp
    static, dynamic = split_dynamic_index_list(shape, DYNAMIC_INDEX)
    properties = _create_reassociation_properties(groups)
    properties["static_output_shape"] = create_dense_array(i64, *static)
    return op_class.create(operands=[source, *dynamic], result_types=[type], properties=properties)


def create_slice_op(
    op_class: Any,
    shaped_operands: Sequence[SSAValue],
    slice_lists: Sequence[Sequence[IntOrValue]],
    type: Attribute,
) -> Operation:
    """Creates an `op_class` op with a result of `type`. Its operands are `shaped_operands`, then
    the dynamic entries of `slice_lists`: the offsets, sizes and strides.
    """
    split_lists = [split_dynamic_index_list(entries, DYNAMIC_INDEX) for entries in slice_lists]
    properties = {
        f"static_{name}": create_dense_array(i64, *static)
        for name, (static, _) in zip(("offsets", "sizes", "strides"), split_lists)
    }
    counts = (*[1] * len(shaped_operands), *(len(dynamic) for _, dynamic in split_lists))
    properties["operandSegmentSizes"] = create_dense_array(i32, *counts)
    operands = [*shaped_operands, *(value for _, dynamic in split_lists for value in dynamic)]
    return op_class.create(operands=operands, result_types=[type], properties=properties)


def _create_reassociation_properties(groups: Groups) -> dict[str, Attribute]:
    return {"reassociation": _create_nested_array(*map(tuple, groups))}


@lru_cache(maxsize=1024)
def _create_nested_array(*groups: tuple[int, ...]) -> Attribute:
    return ArrayAttr(ArrayAttr(IntegerAttr(axis, i64) for axis in group) for group in groups)


def compute_common_groups(source: Sequence[Size], target: Sequence[Size]) -> tuple[Groups, Groups]:
    """Partitions the axes of the shapes `source` and `target` into corresponding groups, split
    wherever their prefix products are equal.
    """
    if not source or not target:
        return [], []
    target_prefixes = list(accumulate(target[:-1], mul))
    splits, have_equal_totals = [(0, 0)], Size.from_product(source) == Size.from_product(target)
    for axis, count in enumerate(accumulate(source[:-1], mul), 1):
        # After a prefix product that may be zero, equal totals imply nothing about the other axes.
        is_safe = count != 0 and (have_equal_totals or count.constant is not None)
        if is_safe and count in target_prefixes[splits[-1][1] :]:
            splits.append((axis, target_prefixes.index(count, splits[-1][1]) + 1))
    splits.append((len(source), len(target)))
    source_groups, target_groups = (
        [range(a[side], b[side]) for a, b in pairwise(splits)] for side in (0, 1)
    )
    return source_groups, target_groups
