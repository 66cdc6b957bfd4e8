"""The builder of the `main` function that operators emit their ops into."""

from collections import ChainMap
from collections.abc import Callable, Generator, Hashable, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from numpy.typing import NDArray
from xdsl.dialects import cf, func
from xdsl.dialects.builtin import ModuleOp, TensorType, i1
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from memplan.analysis.nests.nest import Nest
from memplan.analysis.nests.views import find_view_root
from memplan.analysis.sizes.polynomial import Interval, Size
from memplan.analysis.sizes.shapes import Quantity
from memplan.dialects.arrays import to_element_type
from memplan.errors import MemplanError
from memplan.frontend.model import to_signless
from memplan.passes.cleanup import run_cse_and_dce
from memplan.passes.nest_rewriter import NestRewriter
from memplan.passes.nest_writer import emit_nest
from memplan.passes.shaped_ops import Extent

_ACTIVE_BUILDER: ContextVar[FunctionBuilder] = ContextVar("function_builder")


def get_builder() -> FunctionBuilder:
    """Returns the builder of the enclosing `FunctionBuilder.activate` context."""
    return _ACTIVE_BUILDER.get()


class FunctionBuilder(NestRewriter):
    """Builds the model's `main` function. It only appends ops, so each size is emitted once.

    Operators declare the shapes of their results to its size analysis.
    """

    def __init__(self, on_size_pair: Callable[[Size, Size], None] = lambda a, b: None) -> None:
        """`on_size_pair` is called with two different sizes that must be equal or broadcast."""
        super().__init__()
        self.on_size_pair = on_size_pair
        self.sizes.algebra.merges_divisions = True
        self.entry = Block()
        self.insertion_point = InsertPoint.at_end(self.entry)
        self.params: dict[int, NDArray[Any]] = {}
        self.param_names: dict[int, str] = {}
        self.bound_inputs: dict[SSAValue, NDArray[Any]] = {}
        """The arrays that the caller's `params` bind to inputs."""
        self.symbols: dict[str, Operation] = {}
        """The module's globals and declarations."""
        self.state: dict[str, SSAValue] = {}
        """The values loaded from globals at function entry, by the name of the global."""
        self.epilogue_ops: list[Operation] = []
        self.random_op_count = 0
        """The number of random operators emitted so far."""
        self.induction_variables: list[Size] = []
        """The induction variables of the loops that enclose the insertion point."""
        self._scoped_cache: ChainMap[Hashable, Any] = ChainMap()

    @contextmanager
    def activate(self) -> Generator[None]:
        """Makes `get_builder` return this builder within the context."""
        token = _ACTIVE_BUILDER.set(self)
        try:
            yield
        finally:
            _ACTIVE_BUILDER.reset(token)

    @contextmanager
    def enter_block(self, block: Block) -> Generator[None]:
        """Appends to `block`, whose region the caller inserts at the current insertion point."""
        saved_state = self.insertion_point, self.writer, self._scoped_cache, self.origin
        self.insertion_point = InsertPoint.at_end(block)
        self.writer, self._scoped_cache = (
            self.writer.create_nested(),
            self._scoped_cache.new_child(),
        )
        try:
            yield
        finally:
            self.insertion_point, self.writer, self._scoped_cache, self.origin = saved_state

    def set_location(self, location: Any) -> None:
        """Sets the location of all ops that are inserted from now on."""
        self.origin = func.ReturnOp.create()
        self.origin.location = location

    def set_result_location(self, result: SSAValue | None, location: Any) -> None:
        """Sets the location of the op that defines `result`, if the current operator emitted it."""
        op = result and find_view_root(result).owner
        if isinstance(op, Operation) and op.location is self.origin.location:
            op.location = location

    def get_or_create[T](self, key: Hashable, create: Callable[[], T]) -> T:
        """Returns the value of `key` cached in this or an outer block, or caches `create()`."""
        if key not in self._scoped_cache:
            self._scoped_cache[key] = create()
        return self._scoped_cache[key]

    def materialize_index(self, extent: Extent) -> SSAValue:
        """Returns `extent` as an SSA value of type `index`."""
        if isinstance(extent, SSAValue):
            return extent
        value = self.writer.write(extent)
        self.sizes.declare(Quantity(value), Size.from_value(extent))
        return value

    def create_symbolic_extent(self, value: SSAValue, axis: int | None = None) -> Size:
        """Returns a non-negative symbol for dimension `axis` of `value`, or for `value` itself."""
        return self.sizes.algebra.make_atom(Quantity(value, axis), (), Interval(0))

    def require(self, condition: Size, message: str) -> None:
        """Emits a run-time assertion of `condition`, unless it is constant true.

        Raises `MemplanError` with `message` if `condition` is constant false.
        """
        if condition == 0:
            raise MemplanError(message)
        if condition != 1:
            self.get_or_create(
                (cf.AssertOp, condition),
                lambda: self.insert(cf.AssertOp(self.writer.write(condition, i1), message)),
            )

    def add_param(self, array: NDArray[Any], name: str = "") -> SSAValue:
        """Appends a function argument for the weights `array`, to keep them out of the IR."""
        index, array = len(self.entry.args), to_signless(array)
        self.params[index], self.param_names[index] = array, name or "constant"
        type = TensorType(to_element_type(array.dtype), array.shape)
        return self.entry.insert_arg(type, index)

    def insert_at_entry(self, op: Operation) -> None:
        Rewriter.insert_op(op, InsertPoint.at_start(self.entry))

    def write(self, nest: Nest[Size]) -> SSAValue:
        """Emits `nest` as a linalg op, and returns its first result."""
        self._views.clear()  # the cached views may be in a region that has ended
        return emit_nest(self, nest).results[0]

    def finish(self, results: Sequence[SSAValue]) -> ModuleOp:
        """Terminates the function with a return of `results`, and returns the module."""
        self.insert([*self.epilogue_ops, func.ReturnOp(*results)])
        types = self.entry.arg_types, [result.type for result in results]
        function = func.FuncOp("main", types, Region(self.entry))
        module = ModuleOp([*self.symbols.values(), function])
        module.location = function.location = self.origin.location
        run_cse_and_dce(function)
        return module
