// RUN: memplan-opt %s -p 'static-plan-memory,verify-memory-plan{leaks=false}' | filecheck %s
// RUN: sed 's/constant 8/constant 4/' %s | not memplan-opt -p 'static-plan-memory,verify-memory-plan{leaks=false}' 2>&1 | filecheck %s --check-prefix SHIFT

func.func @main(%x: memref<4xf64, 1>) {
  %shift = arith.constant 8 : index
  %raw = memref.alloc() : memref<40xi8, 1>
  %doubles = memref.view %raw[%shift][] : memref<40xi8, 1> to memref<4xf64, 1>
  memref.copy %x, %doubles : memref<4xf64, 1> to memref<4xf64, 1>
  return
}
// CHECK: memory.alloc_storage(40) {memory.arena, alignment = 8 : i64
// SHIFT: :7:3: error: %doubles is misaligned in %raw: expected an address that is a multiple of 8 bytes, got a remainder of 4
