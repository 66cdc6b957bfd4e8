"""The third stage of `compile`: lowers a planned module to LLVM IR, and then to object code."""

import gc
from dataclasses import replace

from xdsl.dialects import func, memref
from xdsl.dialects.builtin import StringAttr, UnitAttr
from xdsl.rewriter import InsertPoint, Rewriter

from memplan.analysis.nests.lifting import clear_nest_cache
from memplan.codegen import abi
from memplan.codegen.background import BackgroundCompiler
from memplan.codegen.linking import link
from memplan.codegen.machine import list_instruction_sets
from memplan.codegen.program import Program
from memplan.codegen.wide_indices import widen_indices
from memplan.compiler import signatures
from memplan.compiler.planned_entry import find_host_arena
from memplan.compiler.planning import PlannedModule
from memplan.dialects.locations import inherit_location
from memplan.dialects.memory import ARENA, PARAM, AllocStorageOp
from memplan.dialects.traversal import walk_ops
from memplan.frontend.mlir import create_context
from memplan.passes.functions import erase_arguments, find_arguments_with
from memplan.passes.planning.convert_memory_to_memref import ConvertMemoryToMemref
from memplan.runtime import host
from memplan.runtime.graph import GraphCode
from memplan.runtime.library import NativeCode
from memplan.runtime.signature import FunctionType
from memplan.weights import Weight

_LARGE_WEIGHT_BYTES = 128 << 20
"""Above this size, the IR is freed before memory is allocated for the weights."""


def enter_planned_module(program: Program, planned: PlannedModule) -> None:
    """Makes `planned.module` the module in which `program` looks up callees and globals.

    First replaces the params of `planned` (the arguments that are bound to weights) with constant
    globals, in place. Call this before lowering any function of the module.
    """
    program.enter_module(planned.module, _convert_params_to_globals(planned))


def generate_graph_code(
    program: Program, planned: PlannedModule, *, all_arenas: bool = False
) -> GraphCode:
    """Lowers the entry function of `planned` to one native function, and consumes its module.

    The caller of that function supplies the host's arena, or every arena if `all_arenas` is set.
    """
    target = program.target
    arena = find_host_arena(planned.get_function())
    for op in walk_ops(planned.module):
        if isinstance(op, AllocStorageOp) and op is not arena and not all_arenas:
            op.attributes.pop(ARENA, None)
    conversion = ConvertMemoryToMemref(arena="argument", pointer_bytes=target.pointer_bytes)
    conversion.apply(create_context(), planned.module)
    if target.pointer_bytes < 8:
        widen_indices(planned.module)
    enter_planned_module(program, planned)
    main = _define_function(program, planned.get_function())
    return GraphCode(main, define_sizing_functions(program, planned), arena is not None)


def define_sizing_functions(program: Program, planned: PlannedModule) -> tuple[FunctionType, ...]:
    """Lowers the functions that compute the result and arena sizes, and returns their types."""
    return tuple(_define_function(program, planned.get_function(name)) for name in planned.sizing)


def link_native_code(
    program: Program, compiler: BackgroundCompiler, externals: tuple[FunctionType, ...]
) -> NativeCode:
    """Finishes compiling `program`, links its objects, and fills its weights and initial state."""
    target, exported = program.target, list(program.exported)
    if program.launcher.parallel_kernels:
        exported.append(abi.WORKER)
    features = tuple(list_instruction_sets(target))
    compiler.finish(program)
    if program.weights.size > _LARGE_WEIGHT_BYTES:
        clear_nest_cache()
        gc.collect(0)
    blocks = program.weights.build_block(), program.state.build_block(sparse=True)
    return NativeCode(
        host.Processor(target.triple.partition("-")[0], target.cpu, features),
        link(compiler.collect_objects(), exported),
        tuple(program.failures),
        tuple(program.launcher.sites),
        externals,
        tuple(program.c_symbols),
        program.has_internal_calls,
        *blocks,
        writes_state=program.writes_state,
    )


def _define_function(program: Program, function: func.FuncOp) -> FunctionType:
    """Lowers `function` into `program`, and returns its type, named after the generated symbol."""
    native_type = signatures.convert_function_type(function)
    defined = program.define_entry_point(
        function.body, function.function_type.outputs.data, dense=True
    )
    return replace(native_type, name=defined.name)


def _convert_params_to_globals(planned: PlannedModule) -> dict[str, Weight]:
    """Replaces the param arguments with constant globals, and returns their weights by name.

    The `memref.get_global` ops are in the order of first use, which becomes the order in memory.
    """
    entry, weights = planned.get_function(), {}
    params = find_arguments_with(entry, PARAM)
    steps = {op: step for step, op in enumerate(walk_ops(entry))}
    first_use = {p.index: min((steps[use.operation] for use in p.uses), default=0) for p in params}
    names = {param.index: f"memplan param {param.index}" for param in params}
    for param, weight in zip(params, planned.params):
        name = StringAttr(names[param.index])
        definition = memref.GlobalOp.get(name, param.type, UnitAttr(), constant=UnitAttr())
        planned.module.body.block.add_op(definition)
        weights[name.data] = weight
    for function in map(planned.get_function, (planned.entry, *planned.sizing)):
        for position in sorted(names, key=first_use.__getitem__, reverse=True):
            if (argument := function.args[position]).first_use:
                getter = memref.GetGlobalOp(names[position], argument.type)
                inherit_location(getter, function)
                Rewriter.insert_op(getter, InsertPoint.at_start(argument.block))
                argument.replace_all_uses_with(getter.memref)
        erase_arguments(function, names)
    return weights
