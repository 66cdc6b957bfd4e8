// RUN: memplan-opt %s -p static-plan-memory,lower-alloc-tensor,kill-after-last-use,verify-memory-plan | filecheck %s

// The sizes are known after the load. %a is dead when %c is allocated, so they share bytes.
func.func @main(%length: memref<i32>, %out: memref<f32>) {
  %zero = arith.constant 0 : index
  %one = arith.constant 1.0 : f32
  %loaded = memref.load %length[] : memref<i32>
  %n = arith.index_cast %loaded : i32 to index
  %a = memref.alloc(%n) : memref<?xf32>
  linalg.fill ins(%one : f32) outs(%a : memref<?xf32>)
  %b = memref.alloc(%n) : memref<?xf32>
  memref.copy %a, %b : memref<?xf32> to memref<?xf32>
  %c = memref.alloc(%n) : memref<?xf32>
  memref.copy %b, %c : memref<?xf32> to memref<?xf32>
  %first = memref.load %c[%zero] : memref<?xf32>
  memref.store %first, %out[] : memref<f32>
  return
}

// CHECK:      %loaded = memref.load
// CHECK:      %stage = memory.alloc_storage({{.*}}memory.stage
// CHECK-NOT:  memory.alloc_storage
// CHECK:      %a = memory.alloc_tensor %stage[0]
// CHECK:      %b = memory.alloc_tensor %stage[%{{.*}}]
// CHECK:      %c = memory.alloc_tensor %stage[0]
// CHECK:      memory.kill_object %stage
