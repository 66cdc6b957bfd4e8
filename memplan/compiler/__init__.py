"""`memplan.compile`. `driver` runs its stages: `binding`, `planning` and `generation`."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

from memplan.collector import pause_garbage_collector
from memplan.compiler.options import EXECUTORS, Options, check_option
from memplan.runtime.executable import Executable
from memplan.runtime.program import Compiled


def compile(
    source: Any,
    entry: str | Sequence[str] = "main",
    params: Mapping[Any, Any] | None = None,
    max_shapes: Mapping[Any, Sequence[int]] | None = None,
    executor: str = "graph",
    plan: bool = True,
    threads: int = 1,
    cpu: str | None = None,
    memory_limit: int | None = None,
    externals: Mapping[str, Any] | None = None,
    cache: bool = True,
    *,
    disable: Collection[str] = (),
    state: Mapping[Any, Any] | None = None,
    weights: str | None = None,
    scratchpad: int | None = None,
) -> Executable:
    """Plans the memory of a model, and compiles it.

    Args:
        source: a path (`.mlir`, `.onnx`), an xDSL `ModuleOp`, an ONNX `ModelProto`, or a torch
            `ExportedProgram`. A dictionary of those gives an entry point for each key.
        entry: the function to run, or several. A module's only public function needs no name.
        params: {argument position: array}, copied now and removed from the signature.
        max_shapes: {argument position: shape}, the bounds of dynamic dimensions. A key may
            also be an input's name, or a symbolic dimension's with one number.
        executor: "graph" is all native, "vm" is bytecode over native kernels, "debug" is NumPy.
        plan: False gives each buffer an allocation of its own.
        threads: how many threads share each large kernel.
        cpu: an LLVM CPU name; the host's by default.
        memory_limit: the maximum size of the arena, in bytes.
        externals: {declared function: Python callable or C function pointer}.
        cache: keep the result under `MEMPLAN_CACHE_DIR`, or else in the user's cache directory.
        disable: optimisations to leave out, among "simplify", "fuse", "layouts", "fold",
            "in-place", "order", "stream" and "outline".
        state: {input: result}, by name or position. Each result is that input of the next call.
        weights: "bf16", "f16", "int8" or "int4": how contractions store their constant operands.
        scratchpad: the bytes of a space `L1`, in which every op then computes on tiles.
    """
    params = {} if params is None else params
    max_shapes = {} if max_shapes is None else max_shapes
    options = Options(
        entry, params, max_shapes, plan, threads, cpu, memory_limit, disable,
        state={} if state is None else state, weights=weights, scratchpad=scratchpad,
    )  # fmt: skip
    externals = {} if externals is None else externals
    return Executable(compile_with_options(source, options, executor, externals, cache), externals)


def compile_with_options(
    source: Any,
    options: Options,
    executor: str,
    externals: Mapping[str, Any] | None,
    use_cache: bool,
) -> Compiled[Any, Any]:
    """Compiles `source`, or loads the result from the cache if `use_cache` is set.

    If `externals` is None, the result is meant to be saved: the host need not support the target
    CPU, and every external is called through Python.
    """
    # Imported here, so that planning alone loads no JIT, and a cache hit loads no xDSL or LLVM.
    from memplan.frontend.source_file import open_sources
    from memplan.runtime import host
    from memplan.runtime.externals import classify_externals

    check_option(executor in EXECUTORS, "executor", f"one of {', '.join(EXECUTORS)}", executor)
    kinds = None if externals is None else classify_externals(externals)
    if executor != "debug":
        host.describe_cpu()  # raises on an unsupported host, before any work
    with open_sources(source) as opened_source:
        build = partial(_compile_uncached, opened_source, options, executor, externals)
        if not use_cache or executor == "debug":
            return build()
        from memplan.compiler.cache import load_or_build

        return load_or_build(build, opened_source, options, executor, kinds)


@pause_garbage_collector()
def _compile_uncached(
    source: Any, options: Options, executor: str, externals: Mapping[str, Any] | None
) -> Compiled[Any, Any]:
    from memplan.codegen.machine import require_runnable, resolve_target
    from memplan.compiler.driver import compile_source

    target = resolve_target(options.cpu)
    if executor != "debug" and externals is not None:
        require_runnable(target)
    return compile_source(source, options, executor, target, externals)
