"""Emits kernel calls: direct, through the thread pool, or wrapped in the profiler's callbacks."""

from functools import cached_property

from llvmlite import ir
from xdsl.ir import Operation

from memplan.codegen import abi
from memplan.codegen.emitter import LLVMEmitter
from memplan.codegen.kernels import Launch
from memplan.codegen.thread_pool import RUN_PARALLEL
from memplan.codegen.values import I32, POINTER, VOID, Value, declare_function, get_index_type
from memplan.dialects.locations import format_location, get_layer
from memplan.target import Target

# Below this, dispatching to another core takes as long as it saves.
_MIN_PARALLEL_CYCLES = 4_000


class Launcher:
    """Emits the kernel calls of one module, and records their call sites if `observed` is set."""

    def __init__(self, module: ir.Module, target: Target, threaded: bool, observed: bool) -> None:
        self._module, self._target = module, target
        self._threaded, self._observed = threaded, observed
        self.sites: dict[abi.Site, int] = {}
        self.parallel_kernels: list[Value] = []
        """The kernels that threads may run."""

    def launch_kernel(self, emitter: LLVMEmitter, launch_kernel: Launch, op: Operation) -> Value:
        """Emits the call that `launch` describes, and returns the kernel's status. A profile
        attributes the call to `op`.
        """
        work = self._threaded and emitter.mul(launch_kernel.repeats, max(1, launch_kernel.cycles))
        is_parallel = self._threaded and emitter.compare(work, ">=", _MIN_PARALLEL_CYCLES)
        pool = POINTER(None)
        if is_parallel is not False:
            pool = emitter.select(is_parallel, emitter.load_context_pointer(abi.POOL), pool)
            self.parallel_kernels.append(launch_kernel.function)
        job = [pool, launch_kernel.function, launch_kernel.arguments]
        if not self._observed:
            return self._emit_call(emitter.builder, job, is_parallel is not False)
        layer = get_layer(op)
        site = abi.Site(
            op.name, layer and layer.name, format_location(op), launch_kernel.multiply_adds
        )
        site_index = emitter.index_type(self.sites.setdefault(site, len(self.sites)))
        return emitter.builder.call(
            self._profiling_wrapper,
            [emitter.context, site_index, emitter.materialize_index(launch_kernel.repeats), *job],
        )

    def _emit_call(self, builder: ir.IRBuilder, job: list[Value], is_parallel: bool) -> Value:
        """Emits a direct or parallel call for `job`: the pool, the kernel and its arguments."""
        if is_parallel:
            return builder.call(
                declare_function(self._module, RUN_PARALLEL, I32, [POINTER] * 3), job
            )
        (_, kernel, arguments), index = job, get_index_type(self._target)
        return builder.call(kernel, [arguments, index(0), index(1)])

    @cached_property
    def _profiling_wrapper(self) -> Value:
        """The function that calls a kernel between the observer's callbacks. All kernels share it,
        so profiling adds no code at call sites.
        """
        index = get_index_type(self._target)
        kernel = ir.FunctionType(I32, [POINTER, index, index]).as_pointer()
        parameters = [POINTER, index, index, POINTER, kernel, POINTER]
        function = declare_function(self._module, "memplan.observe", I32, parameters)
        function.linkage = "internal"
        function.attributes.add("noinline")
        function.attributes.add("nounwind")
        emitter, (_, site, repeats, *job) = LLVMEmitter(function, self._target, {}), function.args
        builder, observer = emitter.builder, emitter.load_context_pointer(abi.OBSERVER)
        with builder.if_then(builder.icmp_unsigned("==", observer, POINTER(None)), likely=True):
            builder.ret(self._emit_call(builder, job, self._threaded))
        observer.type = ir.FunctionType(VOID, [index, index]).as_pointer()
        builder.call(observer, [index(abi.KERNEL_STARTS), repeats])
        status = self._emit_call(builder, job, self._threaded)
        builder.call(observer, [site, repeats])
        builder.ret(status)
        return function
