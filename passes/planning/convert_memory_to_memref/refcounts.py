"""Adds reference counting for the storages whose last use is not known statically.

Such a storage has a header that contains its count. The allocation including the header is its
*owner*. Every value that control flow forwards is accompanied by the owner of its bytes; a
zero-length owner denotes bytes that are not counted. A view shares its source's reference, so only
control-flow merges change a count.
"""

from collections.abc import Sequence

from xdsl.dialects import arith, func, memref, scf
from xdsl.dialects.builtin import (
    ArrayAttr,
    DictionaryAttr,
    IntegerAttr,
    MemRefType,
    NoneAttr,
    i8,
    i64,
)
from xdsl.dialects.memref import AllocaOp, DeallocOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.rewriter import InsertPoint

from memplan.analysis.graphs import walk_reachable
from memplan.analysis.symbols import get_enclosing_function
from memplan.dialects.memory import AllocStorageOp
from memplan.dialects.traversal import walk_ops
from memplan.dialects.values import get_defining_block
from memplan.interfaces.control_flow import get_exit_terminators
from memplan.passes.builder import IRBuilder
from memplan.passes.functions import add_argument, create_unique_symbol_name
from memplan.passes.memref_types import create_byte_buffer_type
from memplan.passes.planning.convert_memory_to_memref.storages import StorageSpaces
from memplan.passes.planning.ownership.control_flow_edges import (
    ControlFlowEdge,
    collect_edges,
    find_live_range_ends,
    get_received_values,
)
from memplan.passes.planning.ownership.joins import append_operands, append_value
from memplan.passes.planning.ownership.references import References

_ATOMIC_ADD = 1


class RefCounts:
    """Reference counting for the storages `roots`. Only `apply` changes the IR."""

    def __init__(
        self, references: References, roots: Sequence[SSAValue], spaces: StorageSpaces
    ) -> None:
        self._references, self._roots, self._spaces = references, roots, spaces
        self._counted = dict.fromkeys(references.iter_derived_values(roots))
        self._owners: dict[SSAValue, SSAValue] = {}
        self._null_owners: dict[func.FuncOp, SSAValue] = {}
        self._update_functions: dict[tuple[Block | None, Attribute], str] = {}
        merges = [
            value
            for value in self._counted
            if value in references.merges
            and not (value in references.pinned and isinstance(value.owner, func.CallOp))
        ]
        self._release_points = {
            reference: self._find_release_points(reference) for reference in (*roots, *merges)
        }

    def _find_release_points(self, reference: SSAValue) -> list[InsertPoint]:
        """Returns the points after the last uses of `reference` and of its views."""
        references = self._references
        views = walk_reachable(
            [reference],
            lambda v: [a for a in references.aliases.get_targets(v) if a not in references.merges],
        )
        return find_live_range_ends(reference, references.collect_users(views), references.position)

    def apply(self) -> dict[SSAValue, SSAValue]:
        """Inserts the reference counting, and returns the memref that replaces each counted
        storage.
        """
        if not self._roots:
            return {}
        edge_slots = [(edge, self._add_owner_values(edge)) for edge in self._collect_edges()]
        memrefs = {root: self._allocate_counted(root) for root in self._roots}
        selects = self._emit_owner_selects()
        for edge, counted_slots in edge_slots:
            for sender in edge.senders:
                self._forward_owners(sender, edge, counted_slots)
        for reference, release_points in self._release_points.items():
            for insert_point in release_points:
                origin = insert_point.insert_before or get_enclosing_function(insert_point.block)
                self._emit_count_update(IRBuilder(insert_point, origin), reference, -1)
        for select in reversed(selects):
            if not select.result.first_use:
                get_defining_block(select.result).erase_op(select)
        return memrefs

    def _collect_edges(self) -> list[ControlFlowEdge]:
        """Returns the control-flow edges of the module, including calls and returns."""
        edges: list[ControlFlowEdge] = []
        for function, calls in self._references.calls.items():
            width = len(function.function_type.outputs)
            edges.append(ControlFlowEdge(calls, [function.body.blocks[0]], len(function.args)))
            edges.append(ControlFlowEdge(get_exit_terminators(function), calls, width))
            edges += (edge for op in walk_ops(function) if op.regions for edge in collect_edges(op))
        return edges

    def _add_owner_values(self, edge: ControlFlowEdge) -> list[tuple[int, MemRefType]]:
        """Adds an owner to the receivers of `edge` for each counted value that it forwards.

        Returns the position of each such value on the edge, and its owner's type.
        """
        value_lists = [
            _get_last_values(get_received_values(receiver), edge.width)
            for receiver in edge.receivers
        ]
        if not value_lists:  # the results of an outermost function must stay allocated
            value_lists = [_get_last_values(sender.operands, edge.width) for sender in edge.senders]
        slots: list[tuple[int, MemRefType]] = []
        for slot, values in enumerate(zip(*value_lists)):
            if any(value in self._counted for value in values):
                slots.append(
                    (
                        slot,
                        type_ := create_byte_buffer_type(self._spaces.get_memory_space(values[0])),
                    )
                )
                for receiver, value in zip(edge.receivers, values):
                    self._owners[value] = _append_received_value(receiver, type_)
                    self._owners[value].name_hint = "owner"
        return slots

    def _forward_owners(
        self, sender: Operation, edge: ControlFlowEdge, slots: list[tuple[int, MemRefType]]
    ) -> None:
        """Appends the owners of the counted `slots` to the operands of `sender`, retaining them if
        needed.
        """
        values, emit = _get_last_values(sender.operands, edge.width), IRBuilder.before(sender)
        owners: list[SSAValue] = []
        for slot, type_ in slots:
            reference = self._find_reference(values[slot], emit)
            owners.append(emit.cast(self._get_or_create_owner(reference, sender), type_))
            release_points = self._release_points.get(reference, []) if reference else []
            if sender.next_op is None and InsertPoint.before(sender) in release_points:
                release_points.remove(InsertPoint.before(sender))  # the reference moves
            elif reference and not isinstance(sender, func.CallOp):  # a callee only borrows
                self._emit_count_update(emit, reference, 1)
        if edge.receivers and owners:
            _append_owner_operands(sender, owners)

    def _find_reference(self, value: SSAValue, emit: IRBuilder) -> SSAValue | None:
        """Returns the value whose reference `value` shares, or None if `value` is not counted."""
        while value in self._counted and value not in self._owners:
            sources = [s for s in self._references.aliases.get_sources(value) if s in self._counted]
            # the actual source is unknown, so retain the others permanently
            for source in sources[1:]:
                if other := self._find_reference(source, emit):
                    self._emit_count_update(emit, other, 1)
            value = sources[0]
        return value if value in self._owners else None

    def _get_or_create_owner(self, reference: SSAValue | None, user: Operation) -> SSAValue:
        """Returns the owner of `reference`, or the null owner of the function of `user` if it is
        None.
        """
        if reference is not None:
            return self._owners[reference]
        function = get_enclosing_function(user)
        if function not in self._null_owners:
            emit = IRBuilder(InsertPoint.at_start(function.body.blocks[0]), function)
            empty = emit.insert_value(AllocaOp.get(i8, shape=[0]))
            self._null_owners[function] = emit.cast(empty, create_byte_buffer_type(NoneAttr()))
        return self._null_owners[function]

    def _emit_owner_selects(self) -> list[arith.SelectOp]:
        """Emits a select of the owners beside each `arith.select` of counted values, and returns
        them.
        """
        selects = [v.owner for v in self._counted if isinstance(v.owner, arith.SelectOp)]
        selects.sort(key=self._references.position.__getitem__)
        owner_selects: list[arith.SelectOp] = []
        for select in selects:  # create all before setting operands, as one select may use another
            type_ = create_byte_buffer_type(self._spaces.get_memory_space(select.result))
            owner_selects.append(
                arith.SelectOp.create(operands=[select.cond], result_types=[type_])
            )
            self._owners[select.result] = owner_selects[-1].result
        for select, owner_select in zip(selects, owner_selects):
            emit, type_ = (
                IRBuilder.before(select),
                create_byte_buffer_type(self._spaces.get_memory_space(select.result)),
            )
            references = [
                self._find_reference(operand, emit) for operand in (select.lhs, select.rhs)
            ]
            owner_select.set_operands(
                [
                    select.cond,
                    *(
                        emit.cast(self._get_or_create_owner(reference, select), type_)
                        for reference in references
                    ),
                ]
            )
            emit.insert(owner_select)
        return owner_selects

    def _allocate_counted(self, root: SSAValue) -> SSAValue:
        """Allocates the storage `root` behind a header with a count of 1, and returns a view of its
        data.
        """
        op, space = root.owner, self._spaces.get_memory_space(root)
        assert isinstance(op, AllocStorageOp)
        emit, header_bytes = IRBuilder.before(op), max(op.alignment.value.data, 8)
        size = emit.materialize_index(op.size)
        total = emit.insert_value(arith.AddiOp(size, emit.materialize_index(header_bytes)))
        owner = self._owners[root] = emit.allocate(
            create_byte_buffer_type(space), [total], alignment=header_bytes
        )
        owner.name_hint = "owner"
        emit.insert(
            memref.StoreOp.get(_emit_i64(emit, 1), _emit_count_view(emit, owner, space), [])
        )
        return emit.create_view(owner, header_bytes, [size], create_byte_buffer_type(space))

    def _emit_count_update(self, emit: IRBuilder, reference: SSAValue, delta: int) -> None:
        """Emits a call that adds `delta` to the count of `reference`, defining the callee on first
        use.
        """
        function, owner = (
            get_enclosing_function(get_defining_block(reference)),
            self._owners[reference],
        )
        space = self._spaces.get_memory_space(owner)
        if (function.parent, space) not in self._update_functions:
            name = self._update_functions[function.parent, space] = create_unique_symbol_name(
                function, "add_references"
            )
            assert function.parent is not None
            IRBuilder(InsertPoint.at_end(function.parent), function).insert(
                _build_update_function(name, space, function)
            )
        name = self._update_functions[function.parent, space]
        emit.insert(func.CallOp(name, [owner, _emit_i64(emit, delta)], []))


def _build_update_function(name: str, space: Attribute, origin: Operation) -> func.FuncOp:
    """Builds the function that adds to an owner's count and frees the owner at zero.

    The update is atomic, because parallel iterations may share an owner.
    """
    function = func.FuncOp(name, ([create_byte_buffer_type(space), i64], []), visibility="private")
    owner, delta = function.args
    owner.name_hint, delta.name_hint = "owner", "change"
    emit = IRBuilder(InsertPoint.at_end(function.body.block), origin)
    zero = emit.materialize_index(0)
    size = emit.insert_value(memref.DimOp(owner, zero))
    if_counted = _emit_if(emit, emit.insert_value(arith.CmpiOp(size, zero, "ne")), origin)
    emit.insert(func.ReturnOp())
    old_count = if_counted.insert_value(
        memref.AtomicRMWOp.create(
            operands=[delta, _emit_count_view(if_counted, owner, space)],
            result_types=[i64],
            properties={"kind": IntegerAttr(_ATOMIC_ADD, i64)},
        )
    )
    new_count = if_counted.insert_value(arith.AddiOp(old_count, delta))
    is_last = if_counted.insert_value(arith.CmpiOp(new_count, _emit_i64(if_counted, 0), "eq"))
    _emit_if(if_counted, is_last, origin).insert(DeallocOp.get(owner))
    return function


def _emit_if(emit: IRBuilder, condition: SSAValue, origin: Operation) -> IRBuilder:
    """Emits an `scf.if` on `condition`, and returns a builder for its body."""
    arm = Block([scf.YieldOp()])
    emit.insert(scf.IfOp(condition, [], Region(arm)))
    return IRBuilder(InsertPoint.at_start(arm), origin)


def _emit_i64(emit: IRBuilder, value: int) -> SSAValue:
    return emit.insert_value(arith.ConstantOp(IntegerAttr(value, i64)))


def _emit_count_view(emit: IRBuilder, owner: SSAValue, space: Attribute) -> SSAValue:
    return emit.create_view(owner, 0, [], MemRefType(i64, [], NoneAttr(), space))


def _get_last_values(values: Sequence[SSAValue], count: int) -> Sequence[SSAValue]:
    return values[len(values) - count :]


def _append_received_value(receiver: Block | Operation, type_: Attribute) -> SSAValue:
    """Appends a block argument, function argument or result of `type_` to `receiver`."""
    is_entry = isinstance(receiver, Block) and receiver.prev_block is None
    if is_entry and isinstance(function := receiver.parent_op(), func.FuncOp):
        return add_argument(function, type_)
    return append_value(receiver, type_)


def _append_owner_operands(op: Operation, owners: Sequence[SSAValue]) -> None:
    append_operands(op, owners)
    if isinstance(op, func.ReturnOp) and (attrs := get_enclosing_function(op).res_attrs):
        empty_attributes = [DictionaryAttr({})] * (len(op.operands) - len(attrs))
        get_enclosing_function(op).res_attrs = ArrayAttr([*attrs, *empty_attributes])
