"""Temporarily outlines each non-function region that allocates buffers into a function.

While a planning pass runs, the ops of a module body, a `gpu.func` or a kernel op are moved into a
`func.func`. They are moved back afterwards, so the planner and the checker only handle functions.
"""

from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack, contextmanager

from xdsl.dialects import func, memref
from xdsl.dialects.builtin import (
    ArrayAttr,
    ModuleOp,
    StringAttr,
    SymbolRefAttr,
    UnitAttr,
    UnregisteredOp,
)
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.traits import IsolatedFromAbove, IsTerminator, SymbolTable

from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.symbols import get_symbol_table_op
from memplan.dialects.locations import create_error_at, get_op_name
from memplan.dialects.memory import ARENA, AllocStorageOp, AllocTensorOp
from memplan.dialects.spaces import get_recorded_spaces
from memplan.dialects.traversal import get_dialect_name, walk_ops
from memplan.interfaces.behaviour import BORROWS, KERNEL, behaviour_of, is_buffer
from memplan.interfaces.control_flow import get_exit_terminators
from memplan.interfaces.foreign import get_placement_hook, is_container
from memplan.passes.call_bounds import build_bound_attributes
from memplan.passes.effects import collect_live_ins
from memplan.passes.functions import set_argument_attributes

_TERMINATOR_SUFFIXES = ("return", "yield", "terminator", "end")
"""An unregistered op has no traits, so only its name identifies it as a terminator."""


@contextmanager
def as_functions(
    module: ModuleOp, spaces: Sequence[str] = ()
) -> Generator[dict[func.FuncOp, Operation]]:
    """Outlines the regions of `module` for the duration of the block, and yields a mapping from
    each new function to the op that owns its region.

    `spaces` is the pass's `spaces` option.
    """
    with ExitStack() as stack:
        outliner = _Outliner(module, stack, has_limits=bool(spaces or get_recorded_spaces(module)))
        outliner.outline_non_function_regions(module)
        yield outliner.owners


class _Outliner:
    """Finds and outlines regions, and registers their restoration on `stack`.

    `has_limits` says whether any memory spaces are described.
    """

    def __init__(self, module: ModuleOp, stack: ExitStack, has_limits: bool) -> None:
        self._module, self._stack, self._has_limits = module, stack, has_limits
        self.owners: dict[func.FuncOp, Operation] = {}

    def outline_non_function_regions(self, op: Operation) -> None:
        """Recursively outlines the regions of `op` that allocate outside any function, and the
        kernels inside functions.
        """
        for region in op.regions:
            members = _collect_members(region)
            for member in members:
                if isinstance(member, func.FuncOp):
                    self._outline_kernels(member.body, member.sym_name.data)
                else:
                    self.outline_non_function_regions(member)
            members = _collect_members(region)  # now includes the outlined kernels
            executed_ops = (
                child for block in region.blocks for child in block.ops if child not in members
            )
            # The body of an `async.func` may capture its arguments, even if it allocates nothing.
            if any(map(_has_buffers, executed_ops)) or (
                get_op_name(op) == "async.func" and region.blocks
            ):
                symbol = op.get_attr_or_prop("sym_name")
                name = (
                    symbol.data
                    if isinstance(symbol, StringAttr)
                    else self._create_unique_name("main")
                )
                function = self._outline_region(
                    region, name, members, InsertPoint.at_start(region.blocks[0])
                )
                self._outline_kernels(function.body, name)

    def _create_unique_name(self, prefix: str) -> str:
        """Returns `prefix`, with a numeric suffix if the module already has such a symbol."""
        symbols = (op.get_attr_or_prop("sym_name") for op in walk_ops(self._module))
        used_names = {symbol.data for symbol in symbols if isinstance(symbol, StringAttr)}
        names = (prefix, *(f"{prefix}.{index}" for index in range(1, len(used_names) + 1)))
        return next(name for name in names if name not in used_names)

    def _outline_kernels(self, region: Region, name: str) -> None:
        """Recursively outlines the kernel ops in `region` that allocate, as functions called
        `{name}.kernel`.
        """
        region_ops = (op for block in region.blocks for op in block.ops if op.regions)
        for op in [op for op in region_ops if get_dialect_name(op) != "linalg"]:
            is_isolated = op.has_trait(IsolatedFromAbove, value_if_unregistered=False)
            is_kernel = (is_container(op) or is_isolated) and not any(
                e.operands for e in get_exit_terminators(op)
            )
            if is_kernel and _has_buffers(op):
                op.attributes[KERNEL] = UnitAttr()
                self._stack.callback(op.attributes.pop, KERNEL)
            for inner in op.regions:
                if KERNEL in op.attributes and inner.blocks:
                    module_start = InsertPoint.at_start(
                        get_symbol_table_op(op).regions[0].blocks[0]
                    )
                    inner = self._outline_region(
                        inner, self._create_unique_name(f"{name}.kernel"), (), module_start
                    ).body
                self._outline_kernels(inner, name)

    def _outline_region(
        self, region: Region, name: str, members: Iterable[Operation], point: InsertPoint
    ) -> func.FuncOp:
        """Outlines `region`, except for `members`, as the function `name` at the start of the block
        of `point`.
        """
        outlined = _OutlinedRegion(region, name, members)
        for placeholder, member in outlined.members.items():
            # A task may run at any time, which matters in a space with limits.
            nested_functions = (f for f, owner in self.owners.items() if member.is_ancestor(owner))
            names = (
                [SymbolRefAttr(function.sym_name) for function in nested_functions]
                if self._has_limits
                else []
            )
            placeholder.attributes["functions"] = ArrayAttr(names)
        Rewriter.insert_op(outlined.function, InsertPoint.at_start(point.block))
        self._stack.callback(outlined.restore)
        self.owners[outlined.function] = outlined.owner
        return outlined.function


def _collect_members(region: Region) -> dict[Operation, None]:
    """Returns the ops of a one-block `region` that satisfy `_is_member`, as an ordered set."""
    return dict.fromkeys(filter(_is_member, region.ops if len(region.blocks) == 1 else ()))


def _is_member(op: Operation) -> bool:
    """Returns whether `op` is a definition in a module, such as a symbol, and not code that runs in
    order.
    """
    if _is_module(op, False) or (op.get_attr_or_prop("sym_name") is not None and not op.results):
        return True
    # An op with a known behavior is no definition: it may run its regions many times concurrently.
    is_opaque_container = bool(op.regions) and not (
        op.operands or op.results or behaviour_of(op).known
    )
    return is_opaque_container and _is_module(op.parent_op(), True)


def _is_module(op: Operation | None, if_unregistered: bool) -> bool:
    return op is not None and op.has_trait(SymbolTable, value_if_unregistered=if_unregistered)


def _has_buffers(op: Operation) -> bool:
    """Returns whether `op` is or contains an allocation."""
    allocation_classes = memref.AllocOp | memref.AllocaOp | AllocStorageOp | AllocTensorOp
    return any(
        isinstance(inner, allocation_classes) or get_placement_hook(inner) for inner in walk_ops(op)
    )


def _is_terminator(op: Operation) -> bool:
    if isinstance(op, UnregisteredOp):
        return not op.results and get_op_name(op).endswith(_TERMINATOR_SUFFIXES)
    return op.has_trait(IsTerminator)


def _create_placeholder(
    description: str, original: Operation, operands: Sequence[SSAValue]
) -> Operation:
    """Creates an unregistered op that uses `operands`. Error messages show its name, which is
    `description` followed by the name of `original`.
    """
    op = UnregisteredOp.with_name(f"{description} of {get_op_name(original)}").create(
        operands=operands
    )
    op.location = original.location
    return op


def _replace_operands(
    roots: Sequence[Operation], old: Sequence[SSAValue], new: Sequence[SSAValue]
) -> None:
    """Replaces each value in `old` with its counterpart in `new`, in `roots` and nested ops."""
    value_map = dict(zip(old, new))
    for op in (inner for root in roots for inner in walk_ops(root)) if value_map else ():
        if not value_map.keys().isdisjoint(op.operands):
            op.set_operands([value_map.get(value, value) for value in op.operands])


class _OutlinedRegion:
    """Moves the ops of `region` into a new function called `name`, until `restore` is called.

    The region keeps a placeholder op whose operands are its live-in values. It also keeps its
    `members`, each of which is represented in the function by a placeholder that uses the member's
    live-in values.
    """

    def __init__(self, region: Region, name: str, members: Iterable[Operation]) -> None:
        assert region.parent is not None
        self.owner, self._region, entry = region.parent, region, region.blocks[0]
        self.members: dict[Operation, Operation] = {}
        self._detached_operands: dict[Operation, Sequence[SSAValue]] = {}
        for member in members:
            live_ins = list(dict.fromkeys(collect_live_ins(member)))
            Rewriter.insert_op(
                placeholder := _create_placeholder("the body", member, live_ins),
                InsertPoint.before(member),
            )
            self.members[placeholder] = member
            self._detached_operands[member] = Block(
                arg_types=[value.type for value in live_ins]
            ).args
            _replace_operands([member], live_ins, self._detached_operands[member])
        ops = [
            op for block in region.blocks for op in block.ops if op not in self._detached_operands
        ]
        captured = (
            v for op in ops for v in collect_live_ins(op) if not region.is_ancestor(v.owner)
        )
        inputs, sizes = [*entry.args, *dict.fromkeys(captured)], Sizes()
        bounds = [build_bound_attributes(sizes, [value]) for value in inputs]
        body = Region(Block(arg_types=[value.type for value in inputs]))
        for old, new in zip(inputs, body.block.args):
            new.name_hint = old.name_hint
        _replace_operands(ops, inputs, body.block.args)
        body.block.add_ops([entry.detach_op(op) for op in ops if op.parent is entry])
        for block in list(region.blocks)[1:]:
            body.add_block(region.detach_block(block))
        self._terminators = dict(
            self._replace_terminator(b)
            for b in body.blocks
            if not (b.last_op and b.last_op.successors)
        )
        result_types = next(iter(self._terminators)).operand_types if self._terminators else ()
        self.function = func.FuncOp(name, (body.blocks[0].arg_types, result_types), body)
        self.function.location = self.owner.location
        declared = self.owner.get_attr_or_prop("arg_attrs")
        for declared_attributes, bound_entries in zip(
            declared if isinstance(declared, ArrayAttr) else (), bounds
        ):
            bound_entries.update(declared_attributes.data)
        set_argument_attributes(self.function, bounds)
        entry.add_op(self._create_region_placeholder(inputs, name))

    def _create_region_placeholder(self, inputs: Sequence[SSAValue], name: str) -> Operation:
        """Creates the op that represents the execution of the region, with `inputs` as operands."""
        self._region_placeholder = _create_placeholder("a run", self.owner, inputs)
        if KERNEL in self.owner.attributes:
            self._region_placeholder.attributes.update(
                {BORROWS: UnitAttr(), "function": SymbolRefAttr(name)}
            )
        return self._region_placeholder

    def _replace_terminator(self, block: Block) -> tuple[Operation, Operation | None]:
        """Ends `block` with a `func.return`. Returns that op, and the detached terminator if there
        was one.
        """
        terminator = block.last_op if block.last_op and _is_terminator(block.last_op) else None
        return_op = func.ReturnOp(*terminator.operands if terminator else ())
        return_op.location = (terminator or self.owner).location
        if terminator is not None:
            block.detach_op(terminator).set_operands(())
        block.add_op(return_op)
        return return_op, terminator

    def restore(self) -> None:
        """Moves the ops back into the region, and removes the function and the placeholders.

        Raises an error if a pass has changed the function's argument count.
        """
        function, entry, inputs = (
            self.function,
            self._region.blocks[0],
            list(self._region_placeholder.operands),
        )
        first_block, *other_blocks = function.body.blocks
        has_new_arguments = len(first_block.args) != len(inputs)
        for argument, value in zip(first_block.args, inputs):
            hint = value.name_hint
            argument.replace_all_uses_with(value)
            value.name_hint = hint
        for return_op, terminator in self._terminators.items():
            if terminator is not None:
                terminator.set_operands(return_op.operands)
            Rewriter.replace_op(return_op, [terminator] if terminator else [], [])
        Rewriter.erase_op(self._region_placeholder)
        function.detach()
        # A global that a pass has added to the region belongs in the enclosing module.
        if not self.members and not isinstance(self.owner, ModuleOp) and self.owner.parent:
            Rewriter.insert_op(
                [entry.detach_op(op) for op in list(entry.ops)], InsertPoint.before(self.owner)
            )
        members_use_buffers = any(is_buffer(value) for op in self.members for value in op.operands)
        for op in list(first_block.ops):
            op.detach()
            if (
                members_use_buffers
                and isinstance(op, memref.DeallocOp)
                and ARENA in getattr(op.memref.owner, "attributes", ())
            ):
                op.erase()  # the members run after the body, and still need the arena
                continue
            if (member := self.members.get(op)) is not None:
                _replace_operands([member], self._detached_operands[member], op.operands)
                op.erase()
                op = entry.detach_op(member)
            entry.add_op(op)
        for block in other_blocks:
            self._region.add_block(function.body.detach_block(block))
        if has_new_arguments:
            raise create_error_at(
                self.owner, f"{get_op_name(self.owner)} cannot be given more arguments"
            )
