"""The `graph` executor: the whole program is one native call."""

import ctypes
from array import array
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from time import perf_counter
from typing import Any

import numpy as np

from memplan.codegen import abi
from memplan.runtime.entry_point import MAX_CACHED_SHAPES
from memplan.runtime.library import Library
from memplan.runtime.profile import KernelTime, Profile, pop_requested_profile
from memplan.runtime.program import Runner
from memplan.runtime.signature import FunctionType, Shape
from memplan.runtime.slots import (
    copy_decoded_values,
    encode_value,
    free_blocks,
    get_data_address,
    store_exception,
)


@dataclass(frozen=True)
class GraphCode:
    """The native functions of one entry point. The name of each type is the function's symbol."""

    main: FunctionType
    """The entry function. It takes the inputs, the output buffers, and the arena, if any."""
    sizing: tuple[FunctionType, ...]
    takes_arena: bool

    def create_runner(self, library: Library) -> Runner:
        main = NativeFunction(library, self.main)

        def run(arguments: list[Any], arena: np.ndarray) -> Sequence[Any]:
            native_arguments = [*arguments, arena] if self.takes_arena else arguments
            if (profile := pop_requested_profile()) is None:
                return main(native_arguments)
            profile.peak_bytes = len(arena) if self.takes_arena else 0
            profile.allocations = profile.releases = int(self.takes_arena)
            return main(native_arguments, profile)

        sizing = [NativeFunction(library, function_type) for function_type in self.sizing]
        return Runner(run, sizing).wrap_with_file_checks(library.mapping)


class _Event(ctypes.Structure):
    """The arguments of `abi.OBSERVER`. On x86-64 and AArch64 the struct uses the same registers."""

    _fields_ = (("site", ctypes.c_int64), ("repeats", ctypes.c_int64))


def _create_observer(sites: Sequence[abi.Site], profile: Profile, context: int) -> Any:
    """Returns the `abi.OBSERVER` callback, which records kernel times in `profile`.

    An exception is stored in the context at the address `context`. A pending signal's handler runs
    when Python code starts, and ctypes discards what a callback raises. A generator, unlike a
    function, starts inside its `try` block.
    """

    def record_events() -> Generator[None, _Event]:
        times: dict[int, KernelTime] = {}
        start = 0.0
        while True:
            try:
                while (event := (yield)).site == abi.KERNEL_STARTS:
                    start = perf_counter()
                seconds, site = perf_counter() - start, sites[event.site]
                if event.site not in times:
                    times[event.site] = KernelTime(site.name, site.place, layer=site.layer)
                    profile.kernels.append(times[event.site])
                times[event.site].calls += 1
                times[event.site].seconds += seconds
                times[event.site].multiply_adds += site.multiply_adds * event.repeats
            except GeneratorExit:
                return
            except BaseException as error:
                store_exception(context, error)

    next(recorder := record_events())
    return ctypes.CFUNCTYPE(None, _Event)(recorder.send)


class NativeFunction:
    """Calls a native function on validated arguments, and returns copies of its results."""

    def __init__(self, library: Library, function_type: FunctionType) -> None:
        self._library, self._inputs, self._results = (
            library,
            function_type.inputs,
            function_type.results,
        )
        self._function = library.load_function(function_type.name)
        counts = (abi.count_slots(input_type.rank) for input_type in function_type.inputs)
        *starts, self._first_result = accumulate(counts, initial=abi.PYTHON_CONTEXT_WORDS)
        input_slots = list(zip(starts, range(len(starts)), function_type.inputs))
        self._arrays = [
            (slot, index) for slot, index, input_type in input_slots if input_type.shape is not None
        ]
        self._scalars = [
            (slot, index, input_type)
            for slot, index, input_type in input_slots
            if input_type.shape is None
        ]
        self._dynamic_inputs = [
            index for _, index, input_type in input_slots if None in (input_type.shape or ())
        ]
        self._templates: dict[tuple[Shape, ...], array[int]] = {}

    def _build_frame_template(self, arguments: Sequence[Any]) -> array[int]:
        """Returns a cached frame for these shapes. A call fills in only addresses and scalars."""
        key = (
            tuple([arguments[index].shape for index in self._dynamic_inputs])
            if self._dynamic_inputs
            else ()
        )
        if (template := self._templates.get(key)) is None:
            words = [word for pair in zip(arguments, self._inputs) for word in encode_value(*pair)]
            result_slot_count = sum(
                abi.count_slots(result_type.rank) for result_type in self._results
            )
            if len(self._templates) >= MAX_CACHED_SHAPES:
                self._templates.clear()
            template = self._templates[key] = self._library.create_frame(
                [*words, *[0] * result_slot_count]
            )
        return template

    def __call__(self, arguments: Sequence[Any], profile: Profile | None = None) -> Sequence[Any]:
        frame = self._build_frame_template(arguments)[:]
        if profile is not None:
            observer = _create_observer(self._library.code.sites, profile, frame.buffer_info()[0])
            frame[abi.OBSERVER] = ctypes.cast(observer, ctypes.c_void_p).value or 0
        for slot, position in self._arrays:
            frame[slot] = get_data_address(arguments[position])
        for slot, position, scalar_type in self._scalars:
            (frame[slot],) = encode_value(arguments[position], scalar_type)
        try:
            self._library.call(self._function, frame)
            return (
                copy_decoded_values(frame[self._first_result :], self._results)
                if self._results
                else ()
            )
        finally:
            if frame[abi.HEAP]:
                free_blocks(frame[abi.HEAP])
