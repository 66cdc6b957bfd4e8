"""Converts a group of ops and their buffers to a `Kernel` and its call arguments."""

from collections.abc import Callable, Sequence
from typing import Any

from xdsl.dialects.builtin import bf16
from xdsl.ir import Operation, SSAValue

from memplan.analysis.nests.expressions import (
    Accumulator,
    Apply,
    CapturedValue,
    Expression,
    Gather,
    Read,
    replace_subexpression,
    rewrite,
    substitute_loops,
)
from memplan.analysis.nests.indices import Index
from memplan.analysis.nests.lifting import lift
from memplan.analysis.nests.nest import Nest
from memplan.codegen.kernels.fusion_groups import replace_output_read
from memplan.codegen.kernels.kernel import (
    Address,
    Argument,
    CheckedLoad,
    Kernel,
    Load,
    Result,
    StaticOrArgument,
    canonicalize_kernel,
)
from memplan.codegen.values import Builder, MemRefDescriptor, Type, Value
from memplan.dialects.values import get_element_type

Lookup = Callable[[SSAValue], Any]
"""Returns the `MemRefDescriptor` of a memref, or the LLVM value of a scalar."""


def describe_kernel(
    builder: Builder, group: Sequence[Operation], lookup: Lookup, index_llvm_type: Type
) -> tuple[Kernel, list[Value]] | None:
    """Returns the canonical kernel for `group` and its arguments, or None if an op is no `Nest`."""
    nests = [lift(op, lambda value, axis: lookup(value).sizes[axis]) for op in group]
    if None in nests:
        return None
    description = _KernelBuilder(builder, lookup, index_llvm_type)
    kernel = canonicalize_kernel(
        description.build_kernel([nest for nest in nests if nest]), description.multiply_extent
    )
    return kernel, description.arguments


class _KernelBuilder:
    """Builds a `Kernel`, and collects the run-time values that become its arguments."""

    def __init__(self, builder: Builder, lookup: Lookup, index: Type) -> None:
        self.index = index
        self.builder = builder
        self.lookup = lookup
        self.arguments: list[Value] = []
        self.argument_by_value_id: dict[int, Argument] = {}

    def build_kernel(self, nests: list[Nest[Any]]) -> Kernel:
        """Fuses `nests`, a main op with an optional prologue and epilogue, into one kernel."""
        main = next((nest for nest in nests if nest.reductions), nests[0])
        # A `bf16` sum is rounded at each step, so reordering its terms changes it too much.
        is_rounded = get_element_type(main.output.destination) == bf16
        combiner, term = (not is_rounded and main.accumulation) or (None, None)
        results = []
        for output_index, output in enumerate(main.outputs):
            stored = Read(output.destination, output.indices)
            start, finish = stored, Accumulator(output_index)
            if nests[0] is not main:
                start = replace_subexpression(
                    _reindex_elementwise(main, nests[0]), Accumulator(0), stored
                )
            if nests[-1].output.destination is not main.output.destination:
                stored, finish = _reindex_epilogue(main, nests[-1])
            elif nests[-1] is not main:
                finish = _reindex_elementwise(main, nests[-1])
            expressions = rewrite((start, term or output.value, finish), self._lower_expression)
            results.append(Result(self._build_address(stored), *expressions))
        return Kernel(
            tuple(map(self._intern_if_dynamic, main.extents)),
            tuple(results),
            tuple(rewrite(main.checks, self._lower_expression)),
            combiner and Apply(combiner.operator, ()),
        )

    def multiply_extent(self, extent: StaticOrArgument, factor: int) -> StaticOrArgument:
        if isinstance(extent, int):
            return extent * factor
        value = self.arguments[extent.position]
        return self._intern_argument(self.builder.mul(value, value.type(factor)))

    def _lower_expression(self, expression: Expression) -> Expression:
        """Returns `expression` with a reference to an SSA value replaced by a load or a kernel
        argument.
        """
        match expression:
            case Read():
                return Load(self._build_address(expression))
            case CapturedValue(value):
                return self._intern_argument(self.lookup(value))
            case Gather(source, indices):
                buffer: MemRefDescriptor = self.lookup(source)
                sizes = tuple(map(self._intern_if_dynamic, buffer.sizes))
                strides = tuple(map(self._intern_if_dynamic, buffer.strides))
                pointer = self._intern_argument(buffer.pointer)
                return CheckedLoad(pointer, buffer.element_type, sizes, strides, indices)
        return expression

    def _build_address(self, read: Read) -> Address:
        buffer: MemRefDescriptor = self.lookup(read.source)
        fixed, scaled = Index(), []
        for index, stride in zip(read.indices, buffer.strides):
            if isinstance(stride, int) and stride:
                fixed += index * stride
            elif index != Index():
                # A zero stride is passed as an argument too, so that an output still depends on its
                # loops.
                stride_value = self.index(0) if isinstance(stride, int) else stride
                scaled.append((self._intern_argument(stride_value), index))
        return Address(
            self._intern_argument(buffer.pointer), buffer.element_type, fixed, tuple(scaled)
        )

    def _intern_if_dynamic(self, value: int | Value) -> StaticOrArgument:
        return value if isinstance(value, int) else self._intern_argument(value)

    def _intern_argument(self, value: Value) -> Argument:
        """Returns the kernel argument for `value`, adding one on first use."""
        if id(value) not in self.argument_by_value_id:
            self.argument_by_value_id[id(value)] = Argument(len(self.arguments))
            self.arguments.append(value)
        return self.argument_by_value_id[id(value)]


def _reindex_elementwise(main: Nest[Any], elementwise: Nest[Any]) -> Expression:
    """Returns the value that `elementwise` computes on the output of the reduction `main`, in terms
    of `main`'s loops.
    """
    loops = {
        elementwise_index.loop: index
        for elementwise_index, index in zip(elementwise.output.indices, main.output.indices)
    }
    old_loops = [loops[loop] for loop in range(len(elementwise.extents))]
    return rewrite(
        [replace_output_read(elementwise).output.value],
        lambda node: substitute_loops(node, old_loops),
    )[0]


def _reindex_epilogue(main: Nest[Any], epilogue: Nest[Any]) -> tuple[Read, Expression]:
    """Returns the element that `epilogue` writes and the value that it stores, in terms of `main`'s
    loops.

    `epilogue` reads `main`'s accumulator, which stays in registers, and writes another buffer.
    """
    (accumulator_read,) = (
        read for read in epilogue.reads if read.source is main.output.destination
    )
    loops = {
        epilogue_index.loop: index
        for epilogue_index, index in zip(accumulator_read.indices, main.output.indices)
    }
    old_loops = [loops.get(loop, Index()) for loop in range(len(epilogue.extents))]
    stored = substitute_loops(Read(epilogue.output.destination, epilogue.output.indices), old_loops)
    assert isinstance(stored, Read)
    replacements: dict[Expression, Expression] = {
        accumulator_read: Accumulator(0),
        Accumulator(0): stored,
    }
    (value,) = rewrite(
        [epilogue.output.value],
        lambda node: replacements.get(node) or substitute_loops(node, old_loops),
    )
    return stored, value
