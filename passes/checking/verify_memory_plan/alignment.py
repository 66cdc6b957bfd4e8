"""Checks that every view has the alignment that its element type and its users require."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from xdsl.dialects import memref
from xdsl.dialects.builtin import MemRefType, NoneAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.traits import SymbolTable

from memplan.analysis.symbols import get_symbol_table_op
from memplan.dialects.attributes import get_integer_attribute
from memplan.dialects.locations import create_error_at, format_value_name, get_op_name
from memplan.dialects.memory import AllocTensorOp, get_donated_type
from memplan.interfaces.alignment import get_loaded_buffers, get_required_alignments
from memplan.interfaces.behaviour import filter_buffers, may_be_handle
from memplan.interfaces.control_flow import get_exit_terminators
from memplan.interfaces.footprint import buffer_bytes, element_alignment
from memplan.passes.checking.verify_memory_plan.extents import compute_residue, evaluate_bytes
from memplan.passes.checking.verify_memory_plan.invocations import Invocations
from memplan.passes.checking.verify_memory_plan.proofs import Prover

_MALLOC_ALIGNMENT = 16


@dataclass(frozen=True)
class _Requirement:
    """Requires that the base address of a value plus `shift` be a multiple of `alignment`.

    `user` is the op that imposes the requirement on `buffer`.
    """

    user: Operation
    buffer: SSAValue
    alignment: int
    shift: int | None = 0
    """None after a dynamic byte shift, which the program is responsible for keeping aligned."""


TensorRequirements = Mapping[AllocTensorOp, list[tuple[int, int]]]
"""Pairs (shift, alignment): the tensor's address plus the shift is a multiple of the alignment."""


def check_view_alignments(invocations: Invocations, prover: Prover) -> TensorRequirements:
    """Propagates each alignment requirement back to its possible allocations, and checks it there.

    Returns the requirements of placed tensors, whose offsets may be known only in the outermost
    caller.
    """
    pending = deque(
        (buffer, _Requirement(op, buffer, alignment))
        for behaviours in invocations.behaviours.values()
        for op in behaviours
        for buffer, alignment in get_required_alignments(op)
    )
    sources: defaultdict[SSAValue, list[SSAValue]] = defaultdict(list)
    for value, source in _find_sources(invocations) if pending else ():
        sources[value].append(source)
    results: defaultdict[AllocTensorOp, list[tuple[int, int]]] = defaultdict(list)
    visited: defaultdict[tuple[SSAValue, int], set[int | None]] = defaultdict(set)
    while pending:
        value, requirement = pending.popleft()
        shifts = visited[value, requirement.alignment]
        # Of three distinct shifts one is surely misaligned, which bounds the work in a loop.
        if requirement.shift in shifts or len(shifts) > 2 or not may_be_handle(value):
            continue
        shifts.add(requirement.shift)
        op = value.owner
        if isinstance(op, AllocTensorOp):
            if not _is_donated_contents(op):
                results[op].append((requirement.shift or 0, requirement.alignment))
            if isinstance(op.offset, int) and requirement.shift:
                _check_shift(requirement, op.offset, value)
            continue
        if isinstance(op, memref.ViewOp):
            requirement = _add_byte_shift(requirement, op.byte_shift, prover)
        elif not sources[value]:
            _check_root(value, requirement)
        pending += ((source, requirement) for source in sources[value])
    return results


def _find_sources(invocations: Invocations) -> Iterator[tuple[SSAValue, SSAValue]]:
    """Yields the (value, source) alias edges within functions, across calls and through memory."""
    captured: list[SSAValue] = []
    loaded: list[SSAValue] = []
    for behaviours in invocations.behaviours.values():
        for op, behaviour in behaviours.items():
            if op not in invocations.calls:
                yield from behaviour.aliases
                yield from behaviour.forwards
            for function in invocations.invoked.get(op, ()):
                yield from _match_signature(op, function, is_exact=op in invocations.calls)
            if get_op_name(op) in ("memref.store", "async.runtime.store"):
                captured += filter_buffers(behaviour.captures)
            loaded += get_loaded_buffers(op)
    yield from ((a, b) for a in loaded for b in captured if a.type == b.type)


def _match_signature(
    call: Operation, function: FuncOp, is_exact: bool
) -> Iterator[tuple[SSAValue, SSAValue]]:
    """Yields the (value, source) edges between `call` and `function`, by position if `is_exact`,
    else by type.
    """
    if is_exact:
        yield from zip(function.args, call.operands)
        yield from (
            pair
            for terminator in get_exit_terminators(function)
            for pair in zip(call.results, terminator.operands)
        )
        return
    for operand in filter_buffers(call.operands):
        yield from (
            (argument, operand) for argument in function.args if argument.type == operand.type
        )
    for terminator in get_exit_terminators(function):
        yield from (
            (r, value) for value in filter_buffers(terminator.operands) for r in call.results
        )


def _add_byte_shift(requirement: _Requirement, shift: SSAValue, prover: Prover) -> _Requirement:
    residue = compute_residue(evaluate_bytes(shift, prover.sizes), requirement.alignment, prover)
    if requirement.shift is None or not isinstance(residue, int):
        return replace(requirement, shift=None)
    return replace(requirement, shift=(requirement.shift + residue) % requirement.alignment)


def _is_donated_contents(op: AllocTensorOp) -> bool:
    """Returns whether `op` is the contents of a donated argument, which the caller must align."""
    storage = op.storage
    if not isinstance(storage, BlockArgument) or get_donated_type(storage) is None:
        return False
    return op is next(user for user in storage.block.ops if storage in user.operands)


def _check_root(value: SSAValue, requirement: _Requirement) -> None:
    """Checks `requirement` if `value` is an allocation or a global outside any storage.

    The alignment of any other buffer is the responsibility of its provider.
    """
    op, buffer_type = value.owner, value.type
    if isinstance(op, memref.GetGlobalOp):
        op = SymbolTable.lookup_symbol(get_symbol_table_op(op), op.name_)
    if not isinstance(op, memref.AllocOp | memref.AllocaOp | memref.GlobalOp):
        return
    if not isinstance(buffer_type, MemRefType) or buffer_bytes(buffer_type) == 0:
        return
    is_malloc = isinstance(op, memref.AllocOp) and buffer_type.memory_space == NoneAttr()
    actual = max(
        get_integer_attribute(op, "alignment") or 1,
        element_alignment(buffer_type.element_type),
        _MALLOC_ALIGNMENT if is_malloc else 1,
    )
    if actual < requirement.alignment:
        raise create_error_at(
            requirement.user,
            f"{format_value_name(requirement.buffer)} may be misaligned: it needs "
            f"{requirement.alignment} "
            f"bytes, but {format_value_name(value)} is aligned to {actual}; raise that alignment",
        )
    _check_shift(requirement, 0, value)


def _check_shift(requirement: _Requirement, offset: int, root: SSAValue) -> None:
    if residue := (offset + (requirement.shift or 0)) % requirement.alignment:
        raise create_error_at(
            requirement.user,
            f"{format_value_name(requirement.buffer)} is misaligned in "
            f"{format_value_name(root)}: expected an address "
            f"that is a multiple of {requirement.alignment} bytes, got a remainder of {residue}; "
            "change the byte shift of its view",
        )
