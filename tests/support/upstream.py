"""Runs upstream MLIR from the torch-mlir wheel, as a reference that shares no code with memplan."""

import ctypes

import numpy as np
from numpy.lib.stride_tricks import as_strided
from torch_mlir import ir, passmanager, runtime
from torch_mlir.dialects import linalg
from torch_mlir.execution_engine import ExecutionEngine

_TO_LLVM = (
    "convert-linalg-to-loops,scf-forall-to-for,expand-strided-metadata,lower-affine,"
    "func.func(arith-expand),convert-scf-to-cf,func.func(llvm-request-c-wrappers),"
    "func.func(math-expand-ops{ops=fpowi}),convert-math-to-funcs,convert-scf-to-cf,"
    "convert-math-to-llvm,convert-math-to-libm,finalize-memref-to-llvm{use-generic-functions},"
    "convert-to-llvm,reconcile-unrealized-casts"
)
_POISON = 0xFF
_GUARD_BYTES = 64


def parse(text: str) -> ir.Module:
    """Parses `text` with upstream MLIR, which also verifies it, including dominance."""
    context = ir.Context()
    context.enable_multithreading(False)
    return ir.Module.parse(text, context)


class Heap:
    """An allocator that never reuses memory, poisons freed blocks and detects overruns."""

    def __init__(self):
        self.live: dict[int, np.ndarray] = {}
        self.freed: list[np.ndarray] = []
        self.faults: list[str] = []
        self.allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(self._allocate)
        self.free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._free)

    def _allocate(self, size):
        block = np.full(size + _GUARD_BYTES, _POISON, np.uint8)
        self.live[block.ctypes.data] = block
        return block.ctypes.data

    def _free(self, address):
        if (block := self.live.pop(address, None)) is None:
            self.faults.append("a double or stray free")
            return
        if (block[-_GUARD_BYTES:] != _POISON).any():
            self.faults.append("a write past an allocation")
        block.fill(_POISON)
        self.freed.append(block)

    def check(self):
        assert not self.faults, self.faults
        assert not self.live, f"{len(self.live)} allocations leak"
        assert all((block == _POISON).all() for block in self.freed), "a write after a free"


class Program:
    """JIT-compiles a function on memrefs and scalars. A call frees the buffers that it returns."""

    def __init__(self, text: str, entry: str = "main"):
        self.heap, self._entry = Heap(), entry
        module = parse(text)
        (function,) = (op for op in module.body if _get_symbol_name(op) == entry)
        self._results = [_make_result_ctype(type) for type in function.type.results]
        _replace_copies(module)
        passes = passmanager.PassManager.parse(f"builtin.module({_TO_LLVM})", module.context)
        passes.run(module.operation)
        self._engine = ExecutionEngine(module, opt_level=0)
        for name, function in (("alloc", self.heap.allocate), ("free", self.heap.free)):
            address = ctypes.cast(function, ctypes.c_void_p)
            self._engine.raw_register_runtime(f"_mlir_memref_to_llvm_{name}", address)

    def __call__(self, *arguments):
        fields = [(f"result{index}", field) for index, field in enumerate(self._results)]
        record = type("Results", (ctypes.Structure,), {"_fields_": fields})()
        pointers = list(map(_to_pointer, arguments))
        if len(fields) == 1 and not issubclass(self._results[0], ctypes.Structure):
            pointers.append(ctypes.pointer(record))
        elif fields:
            pointers.insert(0, ctypes.pointer(ctypes.pointer(record)))
        self._engine.invoke(self._entry, *pointers)
        results = [getattr(record, name) for name, _ in fields]
        arrays = tuple(map(_to_array, results, self._results))
        for address in {getattr(result, "allocated", None) for result in results}:
            if address in self.heap.live:
                self.heap.free(address)
        return arrays


def _get_symbol_name(op):
    return op.attributes["sym_name"].value if "sym_name" in op.attributes else None


def _make_result_ctype(type):
    is_buffer = isinstance(type, ir.MemRefType)
    name = str(type.element_type if is_buffer else type)
    dtype = {"index": "i8", "i1": "?"}.get(name) or f"{name[0]}{int(name[1:]) // 8}"
    element = np.ctypeslib.as_ctypes_type(np.dtype(dtype))
    if not is_buffer:
        return element
    if type.rank:
        return runtime.make_nd_memref_descriptor(type.rank, element)
    return runtime.make_zero_d_memref_descriptor(element)


def _to_array(result, field):
    if not isinstance(result, ctypes.Structure):
        return np.array(result, field)[()]
    first = np.ctypeslib.as_array(result.aligned, [result.offset + 1])[result.offset :]
    strides = [stride * first.itemsize for stride in getattr(result, "strides", ())]
    return as_strided(first, list(getattr(result, "shape", ())), strides).copy()


def _to_pointer(argument):
    if isinstance(argument, np.ndarray):
        return ctypes.pointer(ctypes.pointer(runtime.get_ranked_memref_descriptor(argument)))
    return ctypes.pointer(np.ctypeslib.as_ctypes(np.array(argument)))


def _replace_copies(module):
    """Replaces `memref.copy` with `linalg.copy`, since the wheel has no `memrefCopy` function."""
    copies = []

    def visit(op):
        if op.name == "memref.copy":
            copies.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    for op in copies:
        with module.context, ir.InsertionPoint(op), op.location:
            linalg.copy(op.operands[0], outs=[op.operands[1]])
        op.erase()
