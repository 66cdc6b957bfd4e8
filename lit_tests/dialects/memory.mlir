// RUN: memplan-opt %s --print-op-generic | memplan-opt -p cse,dce | filecheck %s

func.func @place(%n: index) {
  %fixed = memory.alloc_storage(1024)
  %sized = memory.alloc_storage(%n) {device = 0, scope = "shared"}
  %a = memory.alloc_tensor %fixed[256] : memref<8x8xf32>
  %b = memory.alloc_tensor %sized[%n] (%n) {alignment = 32} : memref<?x8xf32>
  memory.kill_object %a : memref<8x8xf32>
  memory.kill_object %b : memref<?x8xf32>
  return
}

// CHECK:      %fixed = memory.alloc_storage(1024)
// CHECK-NEXT: %sized = memory.alloc_storage(%n) {device = 0 : i64, scope = "shared"}
// CHECK-NEXT: %a = memory.alloc_tensor %fixed[256] : memref<8x8xf32>
// CHECK-NEXT: %b = memory.alloc_tensor %sized[%n] (%n) {alignment = 32 : i64} : memref<?x8xf32>
// CHECK-NEXT: memory.kill_object %a : memref<8x8xf32>
// CHECK-NEXT: memory.kill_object %b : memref<?x8xf32>
