"""The IR builder that all passes use."""

from collections.abc import Callable, Sequence
from typing import Any

from xdsl.builder import Builder
from xdsl.dialects import arith, cf, memref, scf, tensor
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    AffineMapAttr,
    IndexType,
    IntegerAttr,
    MemRefType,
    TensorType,
    i32,
    i64,
)
from xdsl.dialects.linalg import ops as linalg
from xdsl.dialects.linalg.attrs import IteratorTypeAttr
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineMap
from xdsl.rewriter import InsertPoint

from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.materialize import SizeWriter
from memplan.analysis.sizes.polynomial import Size
from memplan.analysis.sizes.shapes import get_static_shape
from memplan.dialects.arrays import create_dense_array
from memplan.dialects.locations import inherit_location
from memplan.dialects.values import get_element_type
from memplan.interfaces.shapes import IntOrValue
from memplan.passes.shaped_ops import (
    Extent,
    compute_collapsed_shape,
    compute_common_groups,
    create_collapse_shape,
    create_expand_shape,
    create_shaped_type,
    to_static_shape,
)

IndexedOperand = tuple[SSAValue, Sequence[int]]
"""A tensor, and for each of its dimensions the index of the loop that iterates over it."""


class IRBuilder(Builder):
    """An xDSL builder that also materializes symbolic sizes, and gives each op the location of
    `origin`.
    """

    def __init__(
        self,
        point: InsertPoint,
        origin: Operation,
        sizes: Sizes | None = None,
        rename: Callable[[SSAValue], SSAValue] = lambda value: value,
        outer: IRBuilder | None = None,
    ) -> None:
        """`outer` is a builder whose materialized sizes dominate `point`, and can be reused.
        `rename` maps the values that sizes refer to.
        """
        super().__init__(point)
        self.origin, self.sizes = origin, sizes or Sizes()
        self.writer = SizeWriter(self.sizes.algebra, self, rename, outer and outer.writer)

    @staticmethod
    def before(op: Operation, sizes: Sizes | None = None) -> IRBuilder:
        return IRBuilder(InsertPoint.before(op), op, sizes)

    def handle_operation_insertion(self, op: Operation) -> None:
        inherit_location(op, self.origin)

    def insert_value(self, op: Operation, named_like: SSAValue | None = None) -> SSAValue:
        """Inserts `op` and returns its first result, with the name hint of `named_like`."""
        result = self.insert(op).results[0]
        if named_like is not None:
            result.name_hint = named_like.name_hint
        return result

    def materialize_index(self, extent: Extent) -> SSAValue:
        """Returns `extent` as an SSA value of type `index`."""
        return extent if isinstance(extent, SSAValue) else self.writer.write(extent)

    def materialize_mixed(
        self, extents: Sequence[Extent], shape: Sequence[int] | None = None
    ) -> list[IntOrValue]:
        """Returns `extents` as integers where `shape` is static, and as SSA values elsewhere. By
        default, every constant extent is static.
        """
        pairs = zip(to_static_shape(extents) if shape is None else shape, extents)
        return [self.materialize_index(extent) if n == DYNAMIC_INDEX else n for n, extent in pairs]

    def allocate(
        self,
        type: Any,
        extents: Sequence[Extent],
        named_like: SSAValue | None = None,
        alignment: int | None = None,
    ) -> SSAValue:
        """Inserts a `memref.alloc` or a `tensor.empty` of `type`, whose dynamic sizes come from
        `extents`.
        """
        dynamic = [
            n for n in self.materialize_mixed(extents, type.get_shape()) if not isinstance(n, int)
        ]
        if isinstance(type, TensorType):
            return self.insert_value(
                tensor.EmptyOp.create(operands=dynamic, result_types=[type]), named_like
            )
        properties: dict[str, Attribute] = {
            "operandSegmentSizes": create_dense_array(i32, len(dynamic), 0)
        }
        if alignment is not None:
            properties["alignment"] = IntegerAttr(alignment, i64)
        op = memref.AllocOp.create(operands=dynamic, result_types=[type], properties=properties)
        return self.insert_value(op, named_like)

    def create_empty(
        self, shape: Sequence[Extent], element_type: Attribute, type_class: Any = TensorType
    ) -> SSAValue:
        """Allocates an uninitialized tensor, or a memref if `type_class` is `MemRefType`."""
        return self.allocate(
            create_shaped_type(type_class, element_type, *to_static_shape(shape)), shape
        )

    def cast(self, value: SSAValue, type: Attribute) -> SSAValue:
        """Casts `value` to `type`, which may differ in memory space, static shape and layout."""
        source_type = value.type
        if (
            isinstance(source_type, MemRefType)
            and isinstance(type, MemRefType)
            and source_type.memory_space != type.memory_space
        ):
            cast_type = MemRefType(
                source_type.element_type, source_type.shape, source_type.layout, type.memory_space
            )
            value = self.insert_value(memref.MemorySpaceCastOp(value, cast_type))
        if value.type == type:
            return value
        op_class = memref.CastOp if isinstance(type, MemRefType) else tensor.CastOp
        return self.insert_value(op_class.create(operands=[value], result_types=[type]), value)

    def create_view(
        self, source: SSAValue, byte_offset: Extent, sizes: Sequence[SSAValue], type: MemRefType
    ) -> SSAValue:
        """Inserts a `memref.view` of `source` at `byte_offset`, with the dynamic `sizes`."""
        operands = [source, self.materialize_index(byte_offset), *sizes]
        return self.insert_value(memref.ViewOp.create(operands=operands, result_types=[type]))

    def copy(self, source: SSAValue, destination: SSAValue) -> None:
        self.insert(memref.CopyOp(source, destination))

    def require_equal(self, a: Size, b: Size, message: str) -> None:
        """Inserts a run-time assertion that `a` equals `b`, unless they are symbolically equal."""
        if a != b:
            equal = self.insert_value(
                arith.CmpiOp(self.materialize_index(a), self.materialize_index(b), "eq")
            )
            self.insert(cf.AssertOp(equal, message))

    def reshape(self, source: SSAValue, shape: Sequence[Size], type: Any) -> SSAValue:
        """Reshapes the tensor `source` to `shape` and `type`, with at most one collapse and one
        expansion.
        """
        element_type, target_shape = type.element_type, to_static_shape(shape)
        source_groups, target_groups = compute_common_groups(self.sizes.infer_shape(source), shape)
        value = source
        if len(source_groups) < len(get_static_shape(source)):
            intermediate_shape = compute_collapsed_shape(get_static_shape(source), source_groups)
            if not source_groups:
                value = self.cast(
                    value, TensorType(element_type, [1] * len(get_static_shape(source)))
                )
            value = self.insert_value(
                create_collapse_shape(
                    value, source_groups, TensorType(element_type, intermediate_shape)
                )
            )
        if len(target_groups) < len(shape):
            target_shape = [
                n if n != DYNAMIC_INDEX else m for n, m in zip(type.get_shape(), target_shape)
            ]
            target_shape = target_shape if target_groups else [1] * len(shape)
            intermediate_shape = compute_collapsed_shape(target_shape, target_groups)
            value = self.cast(value, TensorType(element_type, intermediate_shape))
            sizes = self.materialize_mixed(shape, target_shape)
            value = self.insert_value(
                create_expand_shape(
                    value, target_groups, sizes, TensorType(element_type, target_shape)
                )
            )
        return self.cast(value, type)

    def inline(self, body: Block, *arguments: SSAValue) -> SSAValue:
        """Copies the ops of `body` to the insertion point, with `arguments` for its block
        arguments, and returns the yielded value.
        """
        values: dict[SSAValue, SSAValue] = dict(zip(body.args, arguments))
        *ops, terminator = body.ops
        self.insert([op.clone(values) for op in ops])
        return values.get(terminator.operands[0], terminator.operands[0])

    def build_region(
        self, types: Sequence[Attribute], build_body: Callable[..., Operation]
    ) -> Region:
        """Builds a one-block region with arguments of `types`. `build_body(*arguments)` inserts the
        ops with this builder, and returns the terminator.
        """
        block, saved_state = Block(arg_types=types), (self.insertion_point, self.writer)
        self.insertion_point, self.writer = (
            InsertPoint.at_end(block),
            self.writer.create_nested(),
        )
        self.insert(build_body(*block.args))
        self.insertion_point, self.writer = saved_state
        return Region(block)

    def create_loop(
        self,
        trip_count: Extent,
        iter_args: Sequence[SSAValue],
        body: Callable[..., Sequence[SSAValue]],
    ) -> Sequence[SSAValue]:
        """Inserts an `scf.for` of `trip_count` iterations, and returns its results.
        `body(induction_variable, *iter_args)` returns the values to yield.
        """
        start, stop, step = map(self.materialize_index, (0, trip_count, 1))
        types = [IndexType(), *(value.type for value in iter_args)]
        region = self.build_region(types, lambda *arguments: scf.YieldOp(*body(*arguments)))
        return self.insert(scf.ForOp(start, stop, step, iter_args, region)).results

    def create_generic(
        self,
        inputs: Sequence[IndexedOperand],
        output: IndexedOperand,
        body: Callable[..., SSAValue],
    ) -> SSAValue:
        """Inserts a `linalg.generic`, and returns its result. `body(*input_elements,
        output_element)` returns the value to yield. Loops that do not index `output` are
        reductions.
        """
        values = [value for value, _ in (*inputs, output)]
        loop_count = len({loop for _, loops in (*inputs, output) for loop in loops})
        maps = [
            AffineMapAttr(AffineMap(loop_count, 0, tuple(map(AffineDimExpr, loops))))
            for _, loops in (*inputs, output)
        ]
        iterator_types = [
            IteratorTypeAttr.parallel() if loop in output[1] else IteratorTypeAttr.reduction()
            for loop in range(loop_count)
        ]
        types = [get_element_type(value) for value in values]
        region = self.build_region(types, lambda *arguments: linalg.YieldOp(body(*arguments)))
        return self.insert_value(
            linalg.GenericOp(
                values[:-1], values[-1:], region, maps, iterator_types, [values[-1].type]
            )
        )
