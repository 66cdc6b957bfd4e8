"""Lowers the body of one function to LLVM IR, block by block and op by op."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Protocol

from xdsl.dialects.builtin import IndexType, MemRefType
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from memplan.codegen import buffers, loop_nests, views
from memplan.codegen.abi import Failure
from memplan.codegen.branches import lower_control_flow
from memplan.codegen.buffers import Lowered
from memplan.codegen.cross import is_bare_metal
from memplan.codegen.dma import DmaLowering
from memplan.codegen.emitter import LLVMEmitter
from memplan.codegen.interrupts import UNKNOWN_CYCLES
from memplan.codegen.kernels import Kernels, Launch, find_fusion_groups
from memplan.codegen.kernels.fusion_groups import is_verified_disjoint
from memplan.codegen.launcher import Launcher
from memplan.codegen.memrefs import MEMORY_OPS, copy_elements, emit_memmove
from memplan.codegen.scalars import emit_fault_condition, lower_scalar
from memplan.codegen.state_writes import WRITES_STATE
from memplan.codegen.values import (
    I32,
    Index,
    MemRefDescriptor,
    Type,
    Value,
    get_constant_value,
    get_llvm_type,
)
from memplan.dialects.locations import format_location, format_value_name, get_op_name
from memplan.dialects.structured import as_structured
from memplan.errors import MemplanError
from memplan.interfaces.control_flow import compute_reverse_postorder, iter_successor_ranges

_CYCLES_PER_OP = 4
_MAX_ITERATION_CYCLES = 1 << 12
_BULK_COPIES = ("bufferization.clone", "memref.copy", "memref.dma_start", "memref.realloc")


class ModuleContext(Protocol):
    """The module-level services that lowering a function needs. `Program` implements them."""

    kernels: Kernels
    launcher: Launcher
    dma: DmaLowering
    accesses_elements: bool
    """Whether any code outside the kernels loads or stores a buffer element."""

    def emit_call(
        self, emitter: LLVMEmitter, op: Any, operands: Sequence[Lowered]
    ) -> Sequence[Lowered]: ...

    def get_global(self, emitter: LLVMEmitter, op: Any) -> MemRefDescriptor: ...

    def record_state_write(self, emitter: LLVMEmitter) -> None: ...


class FunctionLowering:
    """Lowers the regions of one function, and maps its SSA values to LLVM values and
    descriptors.
    """

    def __init__(self, emitter: LLVMEmitter, module_context: ModuleContext) -> None:
        self.emitter = emitter
        self._module_context = module_context
        self._values: dict[SSAValue, Lowered] = {}
        self._induction_variables: Sequence[Index] = ()

    def lower_region(
        self,
        region: Region,
        arguments: Sequence[Lowered],
        emit_exit: Callable[[Sequence[Lowered]], None],
        *,
        is_repeated: bool = True,
    ) -> None:
        """Lowers and consumes `region`, with `arguments` bound to its entry block's arguments.

        `emit_exit` terminates each block that returns or yields, and takes the yielded values.
        `is_repeated` is false for an entry point's body, which runs once per call.
        """
        lower_control_flow(region)
        emitter, outer_values, entry = self.emitter, self.emitter.available_values, region.blocks[0]
        emitter.available_values = entry_values = outer_values.new_child()
        self._bind_values(entry.args, arguments)
        block_indices = {
            block: index for index, block in enumerate(compute_reverse_postorder(region))
        }
        op_count = sum(len(block.ops) for block in block_indices)
        iteration_cycles = min(_CYCLES_PER_OP * op_count, _MAX_ITERATION_CYCLES)
        if emitter.cycle_counter and is_repeated:
            emitter.cycle_counter.add_cycles(iteration_cycles)
        # A block is queued when a branch to it is lowered, so its dominators are lowered before it.
        headers: dict[Block, _BlockHeader] = {}
        worklist = deque([entry])
        while worklist:
            block = worklist.popleft()
            if block is not entry:
                emitter.available_values = entry_values.new_child()
                self._bind_values(
                    block.args, headers[block].emit_arguments([arg.type for arg in block.args])
                )
            *ops, terminator = block.ops
            self._lower_ops(block, ops)
            emitter.location = format_location(terminator)
            if emitter.cycle_counter and (terminator.successors or is_repeated):
                is_latch = any(
                    block_indices[s] <= block_indices[block] for s in terminator.successors
                )
                emitter.cycle_counter.flush_cycles(iteration_cycles * is_latch)
            elif emitter.cycle_counter:
                emitter.cycle_counter.discard_cycles()
            for successor in terminator.successors:
                if successor not in headers:
                    headers[successor] = _BlockHeader(emitter)
                    worklist.append(successor)
            if terminator.successors:
                self._lower_branch(terminator, headers)
            else:
                emit_exit(self._lookup_values(terminator.operands))
        for header in headers.values():
            header.connect_phis()
        emitter.available_values = outer_values

    def _lookup_values(self, values: Sequence[SSAValue]) -> list[Lowered]:
        return [self._values[value] for value in values]

    def _bind_values(self, values: Sequence[SSAValue], lowered: Sequence[Lowered]) -> None:
        """Maps `values` to `lowered`, and checks each memref against the static shape of
        its type.
        """
        for value, lowered_value in zip(values, lowered):
            if isinstance(value.type, MemRefType):
                lowered_value = buffers.refine_shape(self.emitter, lowered_value, value.type)
            self._values[value] = self.emitter.materialize_index(lowered_value)

    def _lower_ops(self, block: Block, ops: Sequence[Operation]) -> None:
        """Lowers the non-terminator `ops` of `block`. A fusion group is lowered at its last op."""
        groups = find_fusion_groups(block)
        deferred = {op for group in groups.values() for op in group[:-1]}
        for op in ops:
            self.emitter.location = format_location(op)
            try:
                if op not in deferred:
                    self._bind_values(op.results, self._lower_op(op, groups.get(op, (op,))))
            except MemplanError as error:
                raise MemplanError(error.message, error.place or self.emitter.location) from None

    def _lower_op(self, op: Any, group: Sequence[Operation]) -> Sequence[Lowered]:
        """Lowers `op`, the last op of the fusion group `group`, and returns its results."""
        emitter = self.emitter
        if emitter.cycle_counter and op.name in _BULK_COPIES:
            emitter.cycle_counter.add_cycles(UNKNOWN_CYCLES)
        if op.name == "memref.copy" or as_structured(op):
            self._lower_kernel_group(group)
            return ()
        operands = self._lookup_values(op.operands)
        if op.name in MEMORY_OPS:
            self._module_context.accesses_elements |= op.name in ("memref.load", "memref.store")
            results = MEMORY_OPS[op.name](
                emitter, op, *map(_fold_index_constant, op.operands, operands)
            )
            self._record_state_write([op])  # after the check of a store's indices
            return results if isinstance(results, tuple) else (results,)
        self._record_state_write([op])
        match op.name:
            case "func.call":
                return self._module_context.emit_call(emitter, op, operands)
            case "memref.dma_start" | "memref.dma_wait":
                operand_values = dict(
                    zip(op.operands, map(_fold_index_constant, op.operands, operands))
                )
                self._module_context.dma.lower(emitter, op, operand_values)
                return ()
            case "memref.get_global":
                return (self._module_context.get_global(emitter, op),)
            case "linalg.index":
                return (self._induction_variables[op.dim.value.data],)
            case "cf.assert":
                emitter.require(operands[0], op.msg.data)
                return ()
            case "arith.select" if isinstance(op.result.type, MemRefType):
                return (self._lower_memref_select(op.result.type, *operands),)
            case "builtin.unrealized_conversion_cast" if self._is_noop_cast(op):
                return operands
        if fault := emit_fault_condition(emitter.builder, op, operands):
            emitter.require(emitter.builder.not_(fault[0]), fault[1])
        return lower_scalar(emitter.builder, op, operands, emitter.target)

    def _record_state_write(self, group: Sequence[Operation]) -> None:
        if any(WRITES_STATE in op.attributes for op in group):
            self._module_context.record_state_write(self.emitter)

    def _is_noop_cast(self, op: Operation) -> bool:
        """Returns whether the cast `op` preserves the LLVM types, as between signless and signed
        integers.
        """
        before, after = (
            [get_llvm_type(value_type, self.emitter.target) for value_type in types]
            for types in (op.operand_types, op.result_types)
        )
        return before == after

    def _lower_memref_select(
        self, value_type: Attribute, condition: Value, *choices: MemRefDescriptor
    ) -> Lowered:
        true_slots, false_slots = (
            buffers.pack_value(self.emitter, choice, value_type) for choice in choices
        )
        select = self.emitter.builder.select
        return buffers.unpack_value(
            self.emitter,
            value_type,
            lambda slot, _: select(condition, true_slots[slot], false_slots[slot]),
        )

    def _lower_branch(self, op: Any, headers: dict[Block, _BlockHeader]) -> None:
        """Lowers the terminator `op`. Each outgoing edge gets a block, in which its operands are
        checked.
        """
        emitter, builder = self.emitter, self.emitter.builder
        edges = [builder.append_basic_block("edge") for _ in op.successors]
        if op.name == "cf.br":
            builder.branch(*edges)
        elif op.name == "cf.cond_br":
            builder.cbranch(self._values[op.cond], *edges)
        elif op.name == "cf.switch":
            flag = self._values[op.flag]
            switch = builder.switch(flag, edges[0])
            cases = op.case_values.get_values() if op.case_values else ()
            # LLVM rejects a duplicate case, where MLIR takes the first.
            for case, edge in dict(reversed(list(zip(cases, edges[1:])))).items():
                switch.add_case(flag.type(case), edge)
        else:
            raise MemplanError(f"cannot generate code for {get_op_name(op)}", emitter.location)
        available_values = emitter.available_values
        for edge, (successor, operand_indices) in zip(edges, iter_successor_ranges(op)):
            builder.position_at_end(edge)
            emitter.available_values = available_values.new_child()
            types = [arg.type for arg in successor.args]
            headers[successor].emit_jump(
                self._lookup_values([op.operands[index] for index in operand_indices]), types
            )

    def _lower_kernel_group(self, group: Sequence[Operation]) -> None:
        """Emits shape checks for the linalg ops or copies in `group`, then a `memmove`, a kernel
        call or fallback loops.
        """
        emitter, counts = self.emitter, []
        for op in group:
            emitter.location = format_location(op)
            if nest := as_structured(op):
                counts = loop_nests.compute_checked_extents(
                    emitter, nest, self._lookup_values(nest.operands)
                )
            else:
                self._check_copy(op)
        self._record_state_write(group)
        if len(group) == 1 and group[0].name == "memref.copy" and self._try_emit_memmove(group[0]):
            return
        launch = self._module_context.kernels.prepare_launch(
            emitter.builder, tuple(group), self._values.__getitem__, emitter.context
        )
        self._module_context.accesses_elements |= launch is None
        if launch is not None:
            self._launch_kernel(launch, group)
        elif group[0].name == "memref.copy":
            copy_elements(emitter, *self._lookup_values(group[0].operands))
        else:
            loop_nests.emit_loops(
                emitter, counts, lambda indices: self._lower_iteration(group[0], indices)
            )

    def _check_copy(self, op: Operation) -> None:
        emitter, (source, target) = self.emitter, self._lookup_values(op.operands)
        name = format_value_name(op.operands[1])
        for axis, (source_size, target_size) in enumerate(
            zip(source.sizes, target.sizes, strict=True)
        ):
            message = (
                "cannot copy size ",
                source_size,
                " to size ",
                target_size,
                f" in dimension {axis} of {name}",
            )
            emitter.require(emitter.compare(source_size, "==", target_size), *message)

    def _try_emit_memmove(self, op: Operation) -> bool:
        """Lowers the `memref.copy` `op` to a `memmove` if both sides are contiguous, and returns
        whether it did.
        """
        emitter, (source, target) = self.emitter, self._lookup_values(op.operands)
        name = format_value_name(op.operands[1])
        use_memmove = all(buffers.is_dense(emitter, side) is True for side in (source, target))
        # A bare-metal `memmove` may copy byte by byte, and its stack usage is unspecified.
        use_memmove &= not (is_bare_metal(emitter.target.triple) and is_verified_disjoint(op))
        if use_memmove:
            emit_memmove(
                emitter,
                target.pointer,
                source.pointer,
                views.compute_dense_bytes(emitter, source, name),
            )
        return use_memmove

    def _launch_kernel(self, launch: Launch, group: Sequence[Operation]) -> None:
        """Emits the kernel call `launch`, and maps a nonzero kernel status to the program's failure
        code.
        """
        emitter, builder = self.emitter, self.emitter.builder
        reducing = (op for op in group if (nest := as_structured(op)) and any(nest.reductions))
        status = self._module_context.launcher.launch_kernel(
            emitter, launch, next(reducing, group[-1])
        )
        codes = [
            emitter.register_failure(Failure((text,), format_location(op)))
            for text, op in launch.failures
        ]

        def select_code(default: Value, status_and_code: tuple[int, Value]) -> Value:
            kernel_status, code = status_and_code
            return builder.select(
                builder.icmp_signed("==", status, I32(kernel_status)), code, default
            )

        if codes:
            succeeded = builder.icmp_signed("==", status, I32(0))
            emitter.emit_return_unless(
                succeeded, lambda: reduce(select_code, enumerate(codes[1:], 2), codes[0])
            )
        if emitter.cycle_counter:
            emitter.cycle_counter.add_cycles(launch.poll_cycles)

    def _lower_iteration(self, op: Operation, induction_variables: Sequence[Index]) -> None:
        """Lowers one iteration of the linalg op `op`, for which no kernel exists."""
        emitter, builder, nest = self.emitter, self.emitter.builder, as_structured(op)
        assert nest is not None
        accesses = [
            (
                operand,
                [
                    emitter.evaluate_affine(result, induction_variables, len(induction_variables))
                    for result in affine_map.results
                ],
            )
            for operand, affine_map in zip(self._lookup_values(nest.operands), nest.maps)
        ]
        elements = [
            buffers.load(emitter, operand, indices)
            if isinstance(operand, MemRefDescriptor)
            else operand
            for operand, indices in accesses
        ]
        exit_block = builder.append_basic_block("yielded")

        def emit_exit(results: Sequence[Lowered]) -> None:
            for result, (operand, indices) in zip(results, accesses[len(nest.inputs) :]):
                buffers.store(emitter, result, operand, indices)
            builder.branch(exit_block)

        body = nest.body.parent or Region(nest.body)
        outer, self._induction_variables = self._induction_variables, induction_variables
        self.lower_region(body, elements, emit_exit)
        self._induction_variables = outer
        builder.position_at_end(exit_block)


def _fold_index_constant(value: SSAValue, lowered: Lowered) -> Lowered | int:
    """Returns `lowered` as a Python int if `value` is an index constant, and unchanged
    otherwise.
    """
    constant_value = get_constant_value(lowered) if isinstance(value.type, IndexType) else None
    return lowered if constant_value is None else constant_value


class _BlockHeader:
    """The LLVM block that starts an IR block, with phis for the block's arguments."""

    def __init__(self, emitter: LLVMEmitter) -> None:
        self._emitter = emitter
        self._block = emitter.builder.append_basic_block("join")
        self._phis: list[tuple[int, int, Value]] = []
        self._incoming: list[tuple[Value, list[list[Value]]]] = []

    def emit_jump(self, values: Sequence[Lowered], types: Sequence[Attribute]) -> None:
        """Emits a branch to this block that passes `values`, of `types`."""
        slot_values = [
            buffers.pack_value(self._emitter, value, value_type)
            for value, value_type in zip(values, types)
        ]
        self._incoming.append((self._emitter.builder.block, slot_values))
        self._emitter.builder.branch(self._block)

    def emit_arguments(self, types: Sequence[Attribute]) -> list[Lowered]:
        """Moves the builder to this block, and returns its arguments of `types`, built from
        phis.
        """
        builder = self._emitter.builder

        def emit_phi(slot: int, slot_type: Type) -> Value:
            builder.position_at_start(self._block)
            self._phis.append((len(values), slot, builder.phi(slot_type)))
            builder.position_at_end(self._block)
            return self._phis[-1][2]

        builder.position_at_end(self._block)
        values: list[Lowered] = []
        for value_type in types:
            values.append(buffers.unpack_value(self._emitter, value_type, emit_phi))
        return values

    def connect_phis(self) -> None:
        """Adds the incoming values to the phis, once all branches to this block are emitted."""
        for argument, slot, phi in self._phis:
            for block, slot_values in self._incoming:
                phi.add_incoming(slot_values[argument][slot], block)
