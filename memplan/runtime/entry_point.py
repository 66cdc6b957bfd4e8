"""One entry function of an executable. Calls are validated here, for all executors alike."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from memplan.codegen.layout import ALIGNMENT, allocate_aligned_bytes
from memplan.errors import MemplanError
from memplan.plan import Plan
from memplan.runtime.program import Entry, Instance, Runner
from memplan.runtime.signature import Shape, as_writable_bytes
from memplan.runtime.slots import get_data_address

MAX_CACHED_SHAPES = 1024
_MAX_LISTED_ITEMS = 8  # in an error message
_NO_BYTES = allocate_aligned_bytes(0)


class ArenaPool:
    """Reusable arenas, one for each concurrent call. Each fits any bounded entry point."""

    def __init__(self, plans: Sequence[Plan]) -> None:
        self.alignment = max(ALIGNMENT, *(plan.arena().alignment for plan in plans))
        self._min_bytes = max(plan.arena_bytes or 0 for plan in plans)
        self.free_arenas: list[np.ndarray] = []

    def acquire_arena(self, byte_count: int) -> np.ndarray:
        """Returns a free arena of at least `byte_count` bytes, or allocates one.

        `list.pop` and `list.append` are atomic, so no lock is needed.
        """
        try:
            if len(arena := self.free_arenas.pop()) >= byte_count:
                return arena
        except IndexError:
            pass
        return allocate_aligned_bytes(max(byte_count, self._min_bytes), self.alignment)


class EntryPoint:
    """Validates the arguments of a call, provides its arena and output buffers, and runs it."""

    def __init__(
        self, entry: Entry[Any], instance: Instance, arenas: ArenaPool, memory_limit: int | None
    ) -> None:
        self.signature = signature = entry.signature
        self.plan = entry.plan
        self.runner: Runner = entry.code.create_runner(instance)
        self._arenas, self._memory_limit = arenas, memory_limit
        self._output_types = [signature.results[position] for position in signature.filled]
        self._size_cache: dict[tuple[Any, ...], tuple[int, list[Shape]]] = {}
        self._fixed_sizes = None if self.runner.sizing else self._read_sizes(iter(()))
        self._validated_shapes: list[set[Shape]] = [set() for _ in signature.inputs]

    def compute_arena_bytes(self, arguments: Sequence[Any]) -> int:
        return self._compute_sizes(self._validate_arguments(arguments, []))[0]

    def call(self, arguments: Sequence[Any], arena: Any, out: Any) -> Any:
        """Runs the function. `arena` and `out` are the caller's buffers, or None."""
        copies: list[tuple[int, np.ndarray, np.ndarray]] = []
        values = self._validate_arguments(arguments, copies)
        arena_bytes, shapes = self._fixed_sizes or self._compute_sizes(values)
        out_arrays = None if out is None else self._validate_out(out, shapes)
        caller_arena = None if arena is None else self._validate_arena(arena, arena_bytes)
        if out_arrays or caller_arena is not None:
            self._check_overlaps(values, copies, out_arrays or (), caller_arena)
        results = self._prepare_outputs(shapes, out_arrays)
        pooled_arena = (
            self._allocate_arena(arena_bytes) if caller_arena is None and arena_bytes else None
        )
        try:
            arena_buffer = pooled_arena if caller_arena is None else caller_arena
            returned = self.runner.main(
                values + results, _NO_BYTES if arena_buffer is None else arena_buffer
            )
        finally:
            if pooled_arena is not None:
                self._arenas.free_arenas.append(pooled_arena)
        if copies:
            self._write_back(values, copies)
        if returned or out_arrays:
            results = self._gather_results(results, returned, out_arrays)
        return results[0] if len(results) == 1 else tuple(results) or None

    def _validate_arguments(self, arguments: Sequence[Any], copies: list[Any]) -> list[Any]:
        """Validates `arguments`, and returns the values to run on.

        Appends `(position, original, copy)` to `copies` for each argument that was copied.
        """
        inputs = self.signature.inputs
        if len(arguments) != len(inputs):
            types = ", ".join(
                value_type.text for value_type in inputs[:_MAX_LISTED_ITEMS]
            ) + ", ..." * (len(inputs) > _MAX_LISTED_ITEMS)
            problem = f"expected {len(inputs)} arguments ({types}), got {len(arguments)}"
            raise self.signature.create_error("a call", problem)
        values = list(arguments)
        for position, value_type in enumerate(inputs):
            value = values[position]
            if (
                type(value) is np.ndarray
                and value.shape in self._validated_shapes[position]
                and value.dtype == value_type.dtype
                and value.flags.carray
            ):
                continue
            try:
                value = value_type.validate_value(value)
                values[position] = (
                    value if value_type.shape is None else value_type.ensure_native_layout(value)
                )
            except MemplanError as error:
                raise self.signature.create_error(
                    self.signature.describe_argument(position), error
                ) from None
            is_cacheable = value_type.shape is not None and value_type.is_row_major
            if is_cacheable and len(self._validated_shapes[position]) < MAX_CACHED_SHAPES:
                self._validated_shapes[position].add(value.shape)
            if values[position] is not value:
                copies.append((position, value, values[position]))
        return values

    def _compute_sizes(self, values: list[Any]) -> tuple[int, list[Shape]]:
        """Returns the arena's size and the output shapes for `values`, and caches them."""
        key = tuple(v.shape if isinstance(v, np.ndarray) else v.tobytes() for v in values)
        if (sizes := self._size_cache.get(key)) is None:
            computed_sizes = [int(n) for function in self.runner.sizing for n in function(values)]
            sizes = self._read_sizes(iter(computed_sizes))
            if len(self._size_cache) >= MAX_CACHED_SHAPES:
                self._size_cache.clear()
            self._size_cache[key] = sizes
        return sizes

    def _read_sizes(self, computed_sizes: Iterator[int]) -> tuple[int, list[Shape]]:
        """Returns the arena's size and the output shapes. `computed_sizes` has the dynamic ones."""
        shapes = [
            tuple(next(computed_sizes) if size is None else size for size in value_type.shape or ())
            for value_type in self._output_types
        ]
        for position, shape in zip(self.signature.filled, shapes):
            if any(size < 0 for size in shape):
                problem = f"expected no negative size, got the shape {shape}"
                raise self.signature.create_error(self.signature.describe_result(position), problem)
        arena_bytes = (
            next(computed_sizes) if self.plan.arena_bytes is None else self.plan.arena_bytes
        )
        if arena_bytes < 0:
            raise self._create_arena_error("the size overflows")
        if (limit := self._memory_limit) is not None and arena_bytes > limit:
            raise self._create_arena_error(
                f"the call needs {arena_bytes} bytes, and the limit is {limit}"
            )
        return arena_bytes, shapes

    def _create_arena_error(self, problem: str) -> MemplanError:
        dynamic_buffers = [buffer.name for buffer in self.plan.buffers if buffer.size is None]
        if dynamic_buffers:
            names = ", ".join(dynamic_buffers[:_MAX_LISTED_ITEMS])
            problem += f"; the arguments decide the size of {names}"
        return self.signature.create_error("the arena", problem)

    def _validate_arena(self, arena: Any, arena_bytes: int) -> np.ndarray:
        """Checks the size and alignment of the caller's `arena`, and returns a byte view of it."""
        try:
            buffer = as_writable_bytes(arena)
        except MemplanError as error:
            raise self.signature.create_error("the arena", error) from None
        if len(buffer) < arena_bytes:
            problem = (
                f"the buffer is too small: expected at least {arena_bytes} bytes, got {len(buffer)}"
            )
            raise self.signature.create_error("the arena", problem)
        if len(buffer) and (
            misalignment := get_data_address(buffer) % (alignment := self._arenas.alignment)
        ):
            problem = (
                f"expected an address aligned to {alignment} bytes, got one {misalignment} past"
            )
            raise self.signature.create_error("the arena", f"the buffer is misaligned: {problem}")
        return buffer[:arena_bytes]

    def _allocate_arena(self, arena_bytes: int) -> np.ndarray:
        try:
            return self._arenas.acquire_arena(arena_bytes)
        except MemoryError, ValueError, OverflowError:
            raise self._create_arena_error(f"cannot allocate {arena_bytes} bytes") from None

    def _validate_out(self, out: Any, shapes: list[Shape]) -> list[np.ndarray | None]:
        """Checks `out`, and returns it as a list with an array or None for each result."""
        signature = self.signature
        out_arrays = list(out) if isinstance(out, tuple | list) else [out]
        if len(out_arrays) != len(signature.results):
            problem = f"expected {len(signature.results)} arrays, got {len(out_arrays)}"
            raise signature.create_error("out=", problem)
        known_shapes = dict(zip(signature.filled, shapes))
        for position, array in enumerate(out_arrays):
            if array is not None:
                self._check_out(position, array, known_shapes.get(position))
        return out_arrays

    def _check_out(self, position: int, array: Any, shape: Shape | None) -> None:
        value_type = self.signature.results[position]
        if not isinstance(array, np.ndarray):
            actual = f"a {type(array).__name__}"
        elif not array.flags.writeable:
            actual = "a read-only one"
        elif array.dtype != value_type.dtype or shape not in (None, array.shape):
            actual = f"{array.dtype} of shape {array.shape}"
        else:
            return
        expected = f"a writable array of {value_type.dtype}" + f" of shape {shape}" * (
            shape is not None
        )
        subject = f"out= for {self.signature.describe_result(position)}"
        raise self.signature.create_error(subject, f"expected {expected}, got {actual}")

    def _check_overlaps(
        self,
        values: list[Any],
        copies: list[Any],
        out_arrays: Sequence[Any],
        arena: np.ndarray | None,
    ) -> None:
        """Raises if an `out=` array or `arena` overlaps another of them, or an argument."""
        signature, inputs = self.signature, _collect_original_arrays(values, copies)
        written = [(f"out= for result {p}", a) for p, a in enumerate(out_arrays) if a is not None]
        written += [] if arena is None else [("the arena", arena)]
        for (subject, first), (other, second) in combinations(written, 2):
            if np.shares_memory(first, second):
                raise signature.create_error(subject, f"the buffer overlaps {other}")
        for subject, array in written:
            for position, argument in inputs:
                if np.shares_memory(array, argument):
                    raise signature.create_error(
                        subject, f"the buffer overlaps {signature.describe_argument(position)}"
                    )

    def _prepare_outputs(self, shapes: list[Shape], out_arrays: Sequence[Any] | None) -> list[Any]:
        """Returns a buffer for each output argument: the caller's if usable, or a new array."""
        results = []
        for position, value_type, shape in zip(self.signature.filled, self._output_types, shapes):
            out_array = out_arrays[position] if out_arrays else None
            try:
                usable = out_array is not None and out_array.flags.carray
                results.append(out_array if usable else np.empty(shape, value_type.dtype))
            except MemoryError, ValueError:
                problem = (
                    f"cannot allocate {value_type.dtype} of shape {shape}: the size is too large"
                )
                raise self.signature.create_error(
                    self.signature.describe_result(position), problem
                ) from None
        return results

    def _write_back(
        self, values: list[Any], copies: list[tuple[int, np.ndarray, np.ndarray]]
    ) -> None:
        """Writes each modified memref copy back to the caller's array, to pass it by reference."""
        changed = [
            (position, original, copy)
            for position, original, copy in copies
            if self.signature.inputs[position].by_reference and original.tobytes() != copy.tobytes()
        ]
        for position, original, copy in changed:
            others = [
                array
                for index, array in _collect_original_arrays(values, copies)
                if index != position
            ]
            if any(np.shares_memory(original, other) for other in others):
                problem = (
                    "expected a contiguous array, since it is written and overlaps another argument"
                )
            elif not original.flags.writeable:
                problem = "expected a writable array, since the program writes to it"
            else:
                original[...] = copy
                continue
            raise self.signature.create_error(self.signature.describe_argument(position), problem)

    def _gather_results(
        self, outputs: list[Any], returned: Sequence[Any], out_arrays: Sequence[Any] | None
    ) -> list[Any]:
        """Merges `outputs` and `returned` in result order, and copies them to `out_arrays`."""
        results = list(returned)
        for position, array in zip(self.signature.filled, outputs):
            results.insert(position, array)
        for position, value_type in enumerate(self.signature.results):
            # unsigned in the signature, signless in the IR
            if results[position].dtype != value_type.dtype:
                results[position] = results[position].view(value_type.dtype)
        for position, out_array in enumerate(out_arrays or ()):
            if out_array is not None and out_array is not results[position]:
                self._check_out(position, out_array, results[position].shape)
                out_array[...] = results[position]
                results[position] = out_array
        return results


def _collect_original_arrays(values: list[Any], copies: list[Any]) -> list[tuple[int, np.ndarray]]:
    """Returns the position and the caller's own array for each array argument."""
    originals = {position: original for position, original, _ in copies}
    arrays = ((index, value) for index, value in enumerate(values) if isinstance(value, np.ndarray))
    return [(position, originals.get(position, array)) for position, array in arrays]
