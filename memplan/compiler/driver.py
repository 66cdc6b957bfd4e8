"""Runs the stages of `compile` in order. A cache hit never imports this module."""

from collections.abc import Generator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from memplan.analysis.nests.lifting import cache_nests
from memplan.codegen.abi import mangle_external_name
from memplan.codegen.background import BackgroundCompiler
from memplan.codegen.program import Program
from memplan.collector import pause_garbage_collector
from memplan.compiler import signatures
from memplan.compiler.assembler import generate_vm_code
from memplan.compiler.binding import BoundModule, bind_entry_points
from memplan.compiler.generation import generate_graph_code, link_native_code
from memplan.compiler.options import Options
from memplan.compiler.planning import PlannedModule, plan_module
from memplan.compiler.progress import ProgressCallback, open_progress_line
from memplan.compiler.totals import GlobalSizeTotals
from memplan.dialects.memory import PARAM
from memplan.errors import MemplanError
from memplan.passes.allocators import substitute_allocations
from memplan.passes.functions import find_arguments_with
from memplan.runtime.debug.executor import DebugCode, DebugExternals
from memplan.runtime.externals import get_c_address
from memplan.runtime.program import Compiled, Entry
from memplan.target import Target
from memplan.weights import Weight


@contextmanager
def enter_compilation() -> Generator[ProgressCallback]:
    """Pauses the garbage collector and caches lifted nests. Yields a progress callback."""
    with pause_garbage_collector(), cache_nests(), open_progress_line() as report_progress:
        report_progress("reading")
        yield report_progress


def compile_source(
    source: object,
    options: Options,
    executor: str,
    target: Target,
    externals: Mapping[str, Any] | None,
) -> Compiled[Any, Any]:
    """Binds, plans and generates code for each entry point of `source`.

    `externals` is None if the result is to be saved, and its externals bound when it is loaded.
    """
    c_symbols = {
        name: mangle_external_name(name)
        for name, f in (externals or {}).items()
        if get_c_address(f)
    }
    totals, compiled_entries = GlobalSizeTotals(), []
    with enter_compilation() as report_progress, BackgroundCompiler(target) as compiler:
        program = Program(
            target,
            c_symbols,
            threaded=options.threads > 1,
            observed=executor == "graph",
            in_python=True,
            kernel_module=compiler.get_kernel_module,
        )

        def reserve_weights(params: list[Weight]) -> None:
            if executor != "debug" and not compiled_entries:
                compiler.submit_job(program.weights.reserve(params))

        bound_modules = bind_entry_points(source, options)
        if externals is not None:
            _check_externals(bound_modules, externals)
        called_externals = tuple(
            {
                external.name: external for bound in bound_modules for external in bound.externals
            }.values()
        )
        while bound_modules:
            planned = plan_module(
                bound_modules.pop(0),
                options,
                target,
                report_progress=report_progress,
                on_folded=reserve_weights,
            )
            totals.add(planned)
            substitute_allocations(planned.module)
            report_progress("generating code")
            generate = {
                "graph": generate_graph_code,
                "vm": generate_vm_code,
                "debug": _generate_debug_code,
            }[executor]
            compiled_entries.append((planned.signature, planned.plan, generate(program, planned)))
        report_progress("folding weights")
        shared = (
            DebugExternals(called_externals)
            if executor == "debug"
            else link_native_code(program, compiler, called_externals)
        )
    entries = tuple(
        Entry(signature, totals.apply_to_plan(entry_plan), code)
        for signature, entry_plan, code in compiled_entries
    )
    return Compiled(shared, entries, int(options.threads), options.switches["memory_limit"])


def _check_externals(bound_modules: list[BoundModule], externals: Mapping[str, Any]) -> None:
    """Raises unless `externals` binds every called declaration, and names only declarations."""
    declared = dict.fromkeys(name for bound in bound_modules for name in bound.declaration_names)
    for name in externals:
        if name not in declared:
            choices = ", ".join(declared) or "there are none"
            raise MemplanError(
                f"expected each key of externals to name a declaration ({choices}), got {name!r}",
                bound_modules[0].signature.place,
            )
    for external in (external for bound in bound_modules for external in bound.externals):
        if external.name not in externals:
            problem = (
                f"@{external.name} is declared and called, but not bound: give it in externals="
            )
            raise MemplanError(problem, external.place)


def _generate_debug_code(_: Program, planned: PlannedModule) -> DebugCode:
    positions = [argument.index for argument in find_arguments_with(planned.get_function(), PARAM)]
    params = {
        position: np.array(weight.array(), order="C")
        for position, weight in zip(positions, planned.params)
    }
    dtypes = tuple(
        input_type.dtype
        for input_type in signatures.convert_function_type(planned.get_function()).inputs
    )
    return DebugCode(planned.module, planned.entry, planned.sizing, params, dtypes)
