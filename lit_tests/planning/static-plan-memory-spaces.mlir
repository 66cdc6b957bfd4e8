// RUN: memplan-opt %s -p 'static-plan-memory{spaces="L1 base=0x1000 capacity=1024 alignment=256 spill=L2"}' | filecheck %s
// RUN: not memplan-opt %s -p 'static-plan-memory{spaces="L1 capacity=1024"}' 2>&1 | filecheck %s --check-prefix=FULL

func.func @main() {
  %large = memref.alloc() : memref<1000xi8, "L1">
  %small = memref.alloc() : memref<100xi8, "L1">
  %part = memref.subview %large[0] [100] [1] : memref<1000xi8, "L1"> to memref<100xi8, strided<[1]>, "L1">
  memref.copy %part, %small : memref<100xi8, strided<[1]>, "L1"> to memref<100xi8, "L1">
  return
}
// CHECK: %[[L1:.*]] = memory.alloc_storage(1000) {memory.arena, memory.base = 4096 : i64, alignment = 256 : i64, scope = "L1"}
// CHECK-NEXT: %[[L2:.*]] = memory.alloc_storage(100) {memory.arena, alignment = 1 : i64, scope = "L2"}
// CHECK-NEXT: %large = memory.alloc_tensor %[[L1]][0] : memref<1000xi8, "L1">
// CHECK-NEXT: %small = memory.alloc_tensor %[[L2]][0] : memref<100xi8, "L2">

// FULL: spaces.mlir:8:3: error: space 'L1' does not fit: it needs 1100 bytes, 76 more than its capacity of 1024;
// FULL-SAME: live at this memref.copy: %large ({{.*}}:5:{{[0-9]+}}) of 1000 bytes, %small ({{.*}}:6:{{[0-9]+}}) of 100 bytes
