"""Assembles a planned module into bytecode for the `vm` executor.

Memory ops, branches and calls become instructions. All other ops are outlined into native kernels.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from xdsl.dialects import arith, func
from xdsl.dialects.builtin import MemRefType
from xdsl.ir import Block, Operation, Region, SSAValue

from memplan.analysis.sizes.outline import RESULT
from memplan.analysis.symbols import CalleeResolver
from memplan.codegen.branches import lower_control_flow
from memplan.codegen.buffers import count_type_slots
from memplan.codegen.kernels.fusion_groups import find_register_groups
from memplan.codegen.program import Program
from memplan.codegen.values import get_llvm_type
from memplan.codegen.views import VIEW_LOWERINGS
from memplan.compiler import generation, signatures
from memplan.compiler.planned_entry import find_host_arena
from memplan.compiler.planning import PlannedModule
from memplan.dialects.locations import (
    format_location,
    format_value_name,
    get_layer,
    inherit_location,
)
from memplan.dialects.memory import AllocStorageOp, AllocTensorOp, KillObjectOp, StorageType
from memplan.dialects.traversal import get_dialect_name, walk_ops
from memplan.interfaces.behaviour import behaviour_of
from memplan.interfaces.control_flow import (
    compute_reverse_postorder,
    get_successors,
    iter_successor_ranges,
)
from memplan.passes.effects import collect_live_ins
from memplan.passes.functions import find_arguments_with
from memplan.runtime.bytecode import (
    BytecodeFunction,
    Edge,
    Instruction,
    KernelEntry,
    Placement,
)
from memplan.runtime.vm import VmCode


def generate_vm_code(program: Program, planned: PlannedModule) -> VmCode:
    """Assembles the entry function of `planned` and its callees. Adds the kernels to `program`."""
    generation.enter_planned_module(program, planned)
    entry = planned.get_function()
    main, arena = signatures.convert_function_type(entry), find_host_arena(entry)
    reachable = reversed(CalleeResolver().sort_callees_first([entry]))
    defined = {
        function.sym_name.data: function for function in reachable if not function.is_declaration
    }
    functions = tuple(
        _Assembler(function, program, defined, arena).assemble() for function in defined.values()
    )
    sizing = generation.define_sizing_functions(program, planned)
    return VmCode(functions, main, len(planned.signature.filled), sizing)


def _is_reference(value: SSAValue) -> bool:
    """Returns whether `value` is a memref or a storage, which the VM counts references to."""
    return isinstance(value.type, MemRefType | StorageType)


class _Assembler:
    """Assembles one function. `defined` maps the name of each function with a body to its op."""

    def __init__(
        self,
        function: func.FuncOp,
        program: Program,
        defined: Mapping[str, func.FuncOp],
        arena: AllocStorageOp | None,
    ) -> None:
        self._function, self._program = function, program
        self._defined, self._arena = defined, arena
        self._registers: dict[object, int] = {}
        self._code: list[Instruction] = []

    def assemble(self) -> BytecodeFunction:
        body = self._function.body
        lower_control_flow(body, keep=self._is_all_native)
        arguments = self._assign_argument_registers()
        blocks, start_addresses, end_addresses = compute_reverse_postorder(body), {}, []
        for block in blocks:
            start_addresses[block] = len(self._code)
            fused: dict[Operation, list[Any]] = {
                last: [ops[0].operands[-1].owner, *ops]
                for last, ops in find_register_groups(block).items()
            }
            deferred = {op for ops in fused.values() for op in ops[:-1]}
            for kind, ops in groupby(
                (op for op in block.ops if op not in deferred), self._classify_op
            ):
                if kind == "instruction":
                    self._code += map(self._convert_op, ops)
                else:
                    for group in (
                        [list(ops)] if kind == "scalar" else [fused.get(op, [op]) for op in ops]
                    ):
                        self._emit_kernel_call(group)
            end_addresses.append(len(self._code) - 1)
        liveness = _compute_reference_liveness(blocks)
        for block, end in zip(blocks, end_addresses):
            if block.last_op and block.last_op.successors:
                self._code[end] = self._convert_branch(block.last_op, start_addresses, liveness)
        name = self._function.sym_name.data
        return BytecodeFunction(name, arguments, len(self._registers), tuple(self._code))

    def _get_register(self, value: object) -> int:
        """Returns the register of `value`, which is allocated on first use."""
        return self._registers.setdefault(value, len(self._registers))

    def _create_instruction(
        self, opcode: str, results: Sequence[object], operands: Sequence[object], **details: Any
    ) -> Instruction:
        """Creates an instruction. An `int` operand is an immediate; any other gets a register."""
        encoded_operands = tuple(
            operand if isinstance(operand, int) else self._get_register(operand)
            for operand in operands
        )
        immediate_positions = tuple(
            index for index, operand in enumerate(operands) if isinstance(operand, int)
        )
        return Instruction(
            opcode,
            tuple(map(self._get_register, results)),
            encoded_operands,
            immediate_positions,
            **details,
        )

    def _assign_argument_registers(self) -> int:
        """Assigns registers to the arguments, and returns their count.

        An argument that receives a result is passed as a storage and its dynamic sizes, so this
        also emits the instruction that places the tensor in that storage.
        """
        function, components = self._function, {}
        result_arguments = (
            find_arguments_with(function, RESULT) if function.sym_visibility is None else []
        )
        for argument in function.args:
            if argument in result_arguments:
                dynamic_count = (
                    signatures.convert_type(argument.type, function).shape or ()
                ).count(None)
                components[argument] = [(argument, index) for index in range(1 + dynamic_count)]
            for value in components.get(argument, [argument]):
                self._get_register(value)
        count = len(self._registers)
        for argument, (storage, *sizes) in components.items():
            self._code.append(self._create_alloc_tensor(function, argument, storage, 0, sizes))
        return count

    def _create_alloc_tensor(
        self, op: Operation, tensor: SSAValue, storage: object, offset: object, sizes: Sequence[Any]
    ) -> Instruction:
        placement = Placement(
            format_value_name(tensor), format_location(op), signatures.convert_type(tensor.type, op)
        )
        opcode = "alloc_tensor_reg" if sizes else "alloc_tensor"
        return self._create_instruction(opcode, [tensor], [storage, offset, *sizes], made=placement)

    def _is_instruction(self, op: Operation) -> bool:
        if isinstance(op, func.CallOp):
            return op.callee.string_value() in self._defined
        selects_reference = isinstance(op, arith.SelectOp) and _is_reference(op.result)
        return selects_reference or get_dialect_name(op) == "memory"

    def _is_all_native(self, op: Operation) -> bool:
        """Returns whether `op` can be one kernel: it yields no reference and has no instruction."""
        return not any(map(_is_reference, op.results)) and not any(
            map(self._is_instruction, walk_ops(op))
        )

    def _classify_op(self, op: Operation) -> str:
        ends_block = op.next_op is None and op.parent_op() is self._function
        if ends_block or self._is_instruction(op):
            return "instruction"
        is_scalar = get_dialect_name(op) in ("arith", "math", "cf") or op.name in _SCALAR_OPS
        return "scalar" if is_scalar else "kernel"

    def _convert_op(self, op: Operation) -> Instruction:
        match op:
            case AllocStorageOp():
                users = (use.operation for use in op.storage.uses)
                tensor = next((u.tensor for u in users if isinstance(u, AllocTensorOp)), op.storage)
                alignment, is_arena = op.alignment.value.data, op is self._arena
                placement = Placement(
                    format_value_name(tensor), format_location(op), None, alignment, is_arena
                )
                return self._create_instruction(
                    "alloc_storage", op.results, [op.size], made=placement
                )
            case AllocTensorOp():
                return self._create_alloc_tensor(
                    op, op.tensor, op.storage, op.offset, op.dynamic_sizes
                )
            case KillObjectOp():
                return self._create_instruction("kill_object", (), op.operands)
            case func.CallOp():
                name = op.callee.string_value()
                return self._create_instruction(
                    "call", op.results, op.operands, made=Placement(name, format_location(op))
                )
        # A branch gets a placeholder, which `assemble` patches once all blocks have addresses.
        return self._create_instruction("select" if op.results else "ret", op.results, op.operands)

    def _convert_branch(
        self,
        op: Any,
        start_addresses: Mapping[Block, int],
        liveness: Mapping[Block, _BlockLiveness],
    ) -> Instruction:
        """Returns the instruction for the branch `op`.

        Each edge releases the references that are not live into its target.
        """
        if op.name == "cf.switch":
            cases = [None, *(op.case_values.get_values() if op.case_values else ())]
        else:
            cases = [1, None][-len(op.successors) :]
        selectors = [] if op.name == "cf.br" else op.operands[:1]
        width = get_llvm_type(selectors[0].type, self._program.target).width if selectors else 1
        edges = []
        for case, (target, passed) in zip(cases, iter_successor_ranges(op)):
            pairs = zip(target.args, (op.operands[index] for index in passed))
            moves = tuple(
                (self._get_register(argument), self._get_register(v)) for argument, v in pairs
            )
            dropped = map(
                self._get_register, liveness[op.parent].available_at_exit - liveness[target].live_in
            )
            edges.append(Edge(start_addresses[target], moves, tuple(sorted(dropped)), case, width))
        edges.sort(key=lambda edge: edge.case is None)
        return self._create_instruction(
            "branch" if selectors else "jump", (), selectors, edges=tuple(edges)
        )

    def _emit_kernel_call(self, ops: list[Operation]) -> None:
        """Outlines `ops` into one native kernel, and appends the instruction that invokes it."""
        kernel_ops = {inner for op in ops for inner in walk_ops(op)}
        outputs = [
            result
            for op in ops
            for result in op.results
            if any(self._needs_register(result, use.operation, kernel_ops) for use in result.uses)
        ]
        if not outputs and all(isinstance(op, arith.ConstantOp) for op in ops):
            return
        inputs, body = _outline_ops(ops, outputs)
        types = [value.type for value in outputs]
        symbol = self._program.define_entry_point(body, types).name
        last = ops[-1]
        name = "scalar ops" if len(ops) > 1 else last.name
        slots = tuple(count_type_slots([output_type]) for output_type in types)
        layer = source_layer.name if (source_layer := get_layer(last)) else None
        kernel = KernelEntry(
            symbol, name, format_location(last), slots, last.name in VIEW_LOWERINGS, layer
        )
        if any(behaviour_of(inner).captures for inner in walk_ops(last)):
            self._code.append(
                self._create_instruction("capture", (), list(filter(_is_reference, inputs)))
            )
        self._code.append(self._create_instruction("invoke", outputs, inputs, kernel=kernel))

    def _needs_register(self, value: SSAValue, user: Operation, kernel_ops: set[Operation]) -> bool:
        """Returns whether `user` reads `value` from a register. Kernels clone their constants."""
        if isinstance(value.owner, arith.ConstantOp):
            return self._classify_op(user) == "instruction"
        return user not in kernel_ops


_SCALAR_OPS = ("memref.dim", "memref.load", "affine.apply", "affine.min", "affine.max")


def _outline_ops(
    ops: list[Operation], outputs: Sequence[SSAValue]
) -> tuple[list[SSAValue], Region]:
    """Clones `ops` into a region that returns `outputs`. Returns its live-ins and the region.

    Constant operands are cloned into the region, and are not among the live-in values.
    """
    live_ins = list(dict.fromkeys(collect_live_ins(*ops)))
    constants = [value.owner for value in live_ins if isinstance(value.owner, arith.ConstantOp)]
    inputs = [value for value in live_ins if value.owner not in constants]
    block = Block(arg_types=[value.type for value in inputs])
    value_map: dict[SSAValue, SSAValue] = dict(zip(inputs, block.args))
    for value, argument in value_map.items():
        argument.name_hint = value.name_hint
    for op in (*constants, *ops):
        block.add_op(copy := op.clone(value_map))
        inherit_location(copy, op)
    block.add_op(func.ReturnOp(*(value_map[value] for value in outputs)))
    return inputs, Region(block)


class _BlockLiveness:
    """The references that a block defines, and those that are live on entry to it."""

    def __init__(self, block: Block) -> None:
        ops = list(block.ops)
        self.defined = set(
            filter(_is_reference, (*block.args, *(r for o in ops for r in o.results)))
        )
        self.live_in = set(filter(_is_reference, collect_live_ins(*ops))) - self.defined

    @property
    def available_at_exit(self) -> set[SSAValue]:
        return self.defined | self.live_in


def _compute_reference_liveness(blocks: Sequence[Block]) -> dict[Block, _BlockLiveness]:
    """Computes the live-in references of each of `blocks`, by iterating to a fixed point.

    A value that is passed along a branch has no kill op, so only liveness determines when to
    release it.
    """
    liveness = {block: _BlockLiveness(block) for block in blocks}
    changed = True
    while changed:
        changed = False
        for block in reversed(blocks):
            for successor in get_successors(block):
                if new_live_ins := liveness[successor].live_in - liveness[block].available_at_exit:
                    liveness[block].live_in |= new_live_ins
                    changed = True
    return liveness
