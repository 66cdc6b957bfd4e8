// RUN: memplan-opt %s -p kill-after-last-use,verify-memory-plan | filecheck %s
// RUN: memplan-opt %s -p 'verify-memory-plan{leaks=false}' | filecheck %s
// RUN: not memplan-opt %s -p verify-memory-plan 2>&1 | filecheck %s --check-prefix LEAK
// RUN: sed 's/arena\[32\]/arena[16]/' %s | not memplan-opt -p kill-after-last-use,verify-memory-plan 2>&1 | filecheck %s --check-prefix OVERLAP

func.func @main(%x: memref<8xf32>) {
  %arena = memory.alloc_storage(64)
  %a = memory.alloc_tensor %arena[0] : memref<8xf32>
  memref.copy %x, %a : memref<8xf32> to memref<8xf32>
  %view = memref.cast %a : memref<8xf32> to memref<?xf32>
  %b = memory.alloc_tensor %arena[32] : memref<8xf32>
  memref.copy %view, %b : memref<?xf32> to memref<8xf32>
  return
}

// CHECK: %b = memory.alloc_tensor
// LEAK: verify-memory-plan.mlir:7:3: error: %arena leaks: on some path it is never killed
// OVERLAP: :11:3: error: %b (bytes 16 to 48) overlaps %a (bytes 0 to 32) in %arena, which memref.copy at {{.*}}:12:3 still needs as %view
