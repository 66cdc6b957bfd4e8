"""Tests of heap allocation and deallocation in native code."""

import ctypes

import numpy as np
import pytest
from support.running import allocate_aligned, compile_text, native_executors

from memplan import MemplanError

LIBC = ctypes.CDLL(None)


def measure_heap_bytes():
    class Mallinfo2(ctypes.Structure):
        _fields_ = (("fields", ctypes.c_size_t * 10),)

    LIBC.mallinfo2.restype = Mallinfo2
    fields = LIBC.mallinfo2().fields
    return fields[4] + fields[7]  # hblkhd (mapped) + uordblks (in use)


@native_executors
@pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="needs glibc")
def test_neither_a_failure_nor_a_success_leaks(executor):
    heap_samples = []
    run = compile_text(
        """
    func.func private @look(memref<?xi8>)
    func.func @main(%count: memref<index>, %ok: i1) -> memref<?xi8> {
      %n = memref.load %count[] : memref<index>
      %a = memref.alloc(%n) : memref<?xi8>
      %b = memref.alloc(%n) : memref<?xi8>
      func.call @look(%a) : (memref<?xi8>) -> ()
      cf.assert %ok, "refused"
      memref.copy %a, %b : memref<?xi8> to memref<?xi8>
      return %b : memref<?xi8>
    }""",
        executor,
        externals={"look": lambda a: heap_samples.append(measure_heap_bytes())},
    )
    size, before = np.array(4 << 20), measure_heap_bytes()
    for _ in range(4):
        with pytest.raises(MemplanError, match="refused"):
            run(size, False)
        assert len(run(size, True)) == size
    assert min(heap_samples) - before > size // 2
    assert measure_heap_bytes() - before < size // 2


def test_a_million_iterations_allocate_nothing():
    run = compile_text("""
    !T = tensor<4xi64>
    func.func @main(%x: !T, %iterations: index) -> (!T, !T) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %r:2 = scf.for %i = %c0 to %iterations step %c1 iter_args(%a = %x, %b = %x) -> (!T, !T) {
        %e = tensor.empty() : !T
        %sum = linalg.add ins(%a, %b : !T, !T) outs(%e : !T) -> !T
        scf.yield %b, %sum : !T, !T
      }
      return %r#0, %r#1 : !T, !T
    }""")
    assert "malloc" not in run._compiled.shared.image.imports
    previous, current = 1, 1
    for _ in range(1_000_000):
        previous, current = current, (previous + current) & (2**64 - 1)
    results = run(np.ones(4, np.int64), 1_000_000, arena=allocate_aligned(run.arena_bytes))
    assert [result.view(np.uint64).tolist() for result in results] == [
        [previous] * 4,
        [current] * 4,
    ]
