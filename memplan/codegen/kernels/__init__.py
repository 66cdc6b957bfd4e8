"""Generates vectorized kernels for linalg ops from their indexing maps and bodies.

`fusion_groups` groups ops, `describe` turns a group into a `Kernel`, `scheduler` chooses tiles and
cache blocks, `emit` emits the outer loops, and `accumulate` emits each register tile.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from llvmlite import ir
from xdsl.ir import Operation

from memplan.codegen.interrupts import POLL_INTERVAL_CYCLES, UNKNOWN_CYCLES
from memplan.codegen.kernels.contractions import coalesce_row_loops
from memplan.codegen.kernels.describe import Lookup, describe_kernel
from memplan.codegen.kernels.emit import KernelEmitter
from memplan.codegen.kernels.fusion_groups import find_fusion_groups
from memplan.codegen.kernels.kernel import Kernel
from memplan.codegen.kernels.polling import estimate_cycles
from memplan.codegen.kernels.schedule import estimate_static_cycles
from memplan.codegen.kernels.scheduler import schedule_kernel
from memplan.codegen.values import I32, POINTER, Builder, Index, Type, Value, get_index_type
from memplan.target import Target

__all__ = ["Kernels", "Launch", "find_fusion_groups"]


@dataclass(frozen=True)
class Launch:
    """A prepared kernel call. `function(arguments, partition, partition_count)` does one partition
    of the work.

    It returns 0, or one more than an index in `failures`.
    """

    function: Value
    arguments: Value
    failures: tuple[tuple[str, Operation], ...]
    repeats: Index
    """The product of the extents that are known only at run time."""
    cycles: int
    """The estimated cycles of one repeat, over all partitions."""
    multiply_adds: int
    """The multiply-adds of one repeat, or 0 if the kernel is no contraction."""
    poll_cycles: int
    """The cycles that the caller adds to its count since the last poll for signals."""


class Kernels:
    """The kernels of one LLVM module. Equal kernels are emitted once."""

    def __init__(
        self,
        module: ir.Module,
        target: Target,
        threaded: bool,
        get_kernel_module: Callable[[], ir.Module] | None,
        polls_signals: bool,
    ) -> None:
        """Unless `threaded` is set, a kernel ignores its partition and does all the work.

        If `get_kernel_module` is not None, it returns the module that defines each kernel, and
        `module` only declares them.
        """
        self.threaded, self.get_kernel_module = threaded, get_kernel_module
        self.module, self.polls_signals = module, polls_signals
        self.target = target
        self.emitted: dict[tuple[Kernel, Type], tuple[Value, list[str], int]] = {}
        self.slots: dict[tuple[str, Type], Value] = {}

    def prepare_launch(
        self, builder: Builder, group: Sequence[Operation], lookup: Lookup, context: Value
    ) -> Launch | None:
        """Emits the kernel for `group` unless it exists, and the stores of its arguments. Returns
        None if an op's body needs the fallback loops.
        """
        described = describe_kernel(builder, group, lookup, get_index_type(self.target))
        if described is None:
            return None
        kernel, arguments = described
        poll_cycles = estimate_cycles(kernel, self.target)
        is_long = poll_cycles is None or poll_cycles > POLL_INTERVAL_CYCLES
        if interruptible := self.polls_signals and is_long:
            arguments = [*arguments, context]
        layout = ir.LiteralStructType([argument.type for argument in arguments])
        if (kernel, layout) not in self.emitted:
            self.emitted[kernel, layout] = self._emit_kernel(kernel, layout, interruptible)
        function, messages, cycles = self.emitted[kernel, layout]
        packed = self._allocate_argument_struct(builder, layout)
        for index, argument in enumerate(arguments):
            builder.store(argument, builder.gep(packed, [I32(0), I32(index)], source_etype=layout))
        dynamic_extents = [
            arguments[extent.position] for extent in kernel.extents if not isinstance(extent, int)
        ]
        repeats = reduce(builder.mul, dynamic_extents) if dynamic_extents else 1
        failures = tuple((message, group[-1]) for message in messages)
        multiply_adds = kernel.static_iterations * bool(kernel.factors)
        poll_cycles = UNKNOWN_CYCLES if poll_cycles is None else poll_cycles
        return Launch(function, packed, failures, repeats, cycles, multiply_adds, poll_cycles)

    def _emit_kernel(
        self, kernel: Kernel, layout: Type, interruptible: bool
    ) -> tuple[Value, list[str], int]:
        """Schedules and emits `kernel`, and returns the function to call, its failure messages and
        its estimated cycles.
        """
        index = get_index_type(self.target)
        signature = ir.FunctionType(I32, [POINTER, index, index])
        name = f"memplan.kernel.{len(self.emitted)}"
        function = declaration = ir.Function(self.module, signature, name)
        if self.get_kernel_module:
            function = ir.Function(self.get_kernel_module(), signature, name)
        function.linkage = declaration.linkage = "hidden" if self.get_kernel_module else "internal"
        function.attributes.add("noinline")
        function.attributes.add("nounwind")
        plan = schedule_kernel(kernel, self.target)
        if (merged := coalesce_row_loops(kernel, plan)) is not kernel:
            kernel, plan = merged, schedule_kernel(merged, self.target)
        messages = KernelEmitter(
            function, kernel, plan, layout, self.target, self.threaded, interruptible
        ).emit_body()
        return declaration, messages, estimate_static_cycles(kernel, plan)

    def _allocate_argument_struct(self, builder: Builder, layout: Type) -> Value:
        """Returns stack space for a struct of `layout`. Calls with the same layout share it, so
        that the frame does not grow with the program.
        """
        key = builder.function.name, layout
        if key not in self.slots:
            current_block = builder.block
            builder.position_at_start(builder.function.entry_basic_block)
            self.slots[key] = builder.alloca(layout)
            self.slots[key].type = POINTER
            builder.position_at_end(current_block)
        return self.slots[key]
