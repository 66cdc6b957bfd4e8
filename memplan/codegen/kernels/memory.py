"""Emits scalar and vector loads and stores: contiguous, masked, or gathered and scattered."""

from llvmlite import ir
from xdsl.ir import Attribute

from memplan.codegen.values import (
    I1,
    I32,
    Builder,
    Value,
    call_intrinsic,
    get_byte_width,
    get_llvm_type,
    get_scalar_type,
    get_storage_type,
    get_vector_type,
    load_element,
    make_constant,
    resize_integer,
    store_element,
)
from memplan.target import Target


def offset_pointer(builder: Builder, pointer: Value, offset: Value, element_type: ir.Type) -> Value:
    """Returns `pointer` advanced by `offset` elements. A vector of offsets gives a vector of
    pointers.
    """
    result = builder.gep(pointer, [offset], source_etype=element_type)
    if isinstance(offset.type, ir.VectorType):
        result.type = get_vector_type(pointer.type, offset.type.count)
    return result


def load(
    builder: Builder, pointer: Value, element: Attribute, lanes: int, mask: Value, target: Target
) -> Value:
    """Loads `lanes` values of `element` under `mask`, which may be None. `pointer` addresses
    contiguous values, or is a vector of pointers.
    """
    if lanes == 1:
        return load_element(builder, pointer, element, target)
    stored = get_vector_type(get_storage_type(element, target), lanes)
    if mask is None and not isinstance(pointer.type, ir.VectorType):
        value = builder.load(pointer, typ=stored, align=get_byte_width(stored.element))
    else:
        name = "masked.gather" if isinstance(pointer.type, ir.VectorType) else "masked.load"
        arguments = [
            pointer,
            _get_alignment(stored),
            _get_mask_or_all_lanes(mask, lanes),
            make_constant(stored, 0),
        ]
        value = call_intrinsic(builder, name, arguments, stored, [stored, pointer.type])
    result_type = get_vector_type(get_llvm_type(element, target), lanes)
    if result_type.element == I1:
        return builder.icmp_unsigned("!=", value, make_constant(stored, 0))
    return value if result_type == stored else builder.trunc(value, result_type)


def store(
    builder: Builder, value: Value, pointer: Value, element: Attribute, mask: Value, target: Target
) -> None:
    """Stores the scalar or vector `value` under `mask`, which may be None, at a pointer or a vector
    of pointers.
    """
    if not isinstance(value.type, ir.VectorType):
        store_element(builder, value, pointer)
        return
    stored = get_vector_type(get_storage_type(element, target), value.type.count)
    if stored != value.type:
        value = resize_integer(builder, value, stored, signed=get_scalar_type(value.type) != I1)
    if mask is None and not isinstance(pointer.type, ir.VectorType):
        builder.store(value, pointer, align=get_byte_width(stored.element))
    elif _is_first_lane_only(mask) and not isinstance(pointer.type, ir.VectorType):
        # With AVX-512, LLVM 22 folds a truncation into such a store, and then writes the wide lane.
        store_element(builder, builder.extract_element(value, I32(0)), pointer)
    else:
        name = "masked.scatter" if isinstance(pointer.type, ir.VectorType) else "masked.store"
        arguments = [
            value,
            pointer,
            _get_alignment(stored),
            _get_mask_or_all_lanes(mask, stored.count),
        ]
        call_intrinsic(builder, name, arguments, ir.VoidType(), [stored, pointer.type])


def _is_first_lane_only(mask: Value) -> bool:
    lanes = mask.constant if type(mask) is ir.Constant else []
    return [index for index, lane in enumerate(lanes) if lane.constant] == [0]


def _get_alignment(stored: ir.VectorType) -> Value:
    return I32(get_byte_width(stored.element))


def _get_mask_or_all_lanes(mask: Value, lanes: int) -> Value:
    return make_constant(get_vector_type(I1, lanes), 1) if mask is None else mask
