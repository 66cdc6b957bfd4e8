// RUN: memplan-opt %s --split-input-file --verify-diagnostics --allow-unregistered-dialect -p 'static-plan-memory{spaces="L1 base=0x1000 capacity=128"},kill-after-last-use,verify-memory-plan' 2>%t | filecheck %s
// RUN: filecheck %s --check-prefix WARNING < %t

// WARNING: warning: nothing lives in space 'L1'; the spaces in use are: 'global', 'l1'
func.func @main(%in: memref<1024xf32>) {
  %a = memref.alloc() : memref<1024xf32, "l1">
  memref.copy %in, %a : memref<1024xf32> to memref<1024xf32, "l1">
  return
}

// -----
// CHECK: error: space 'L1' does not fit: it needs 4096 bytes, {{.*}} @table
memref.global "private" @table : memref<1024xf32, "L1"> = uninitialized

// -----
// CHECK: error: space 'L1' cannot bound the instances of %a {{.*}} each run of npu.region may need its own
func.func @main() {
  "npu.region"() ({
    %a = memref.alloc() : memref<4xf32, "L1">
    "npu.end"() : () -> ()
  }) : () -> ()
  return
}

// -----
// CHECK:      memory.spaces = ["L1 base=4096 capacity=128"]
// CHECK-NEXT: func.func private @kernel() {
// CHECK-NEXT:   memory.alloc_storage(64) {memory.arena, memory.base = 4096
// CHECK:      func.func @main
// CHECK-NEXT:   memory.alloc_storage(64) {memory.arena, memory.base = 4160
func.func private @kernel() {
  %scratch = memref.alloc() : memref<16xf32, "L1">
  return
}
func.func @main(%in: memref<16xf32>, %out: memref<16xf32>) {
  %kept = memref.alloc() : memref<16xf32, "L1">
  memref.copy %in, %kept : memref<16xf32> to memref<16xf32, "L1">
  "npu.launch"() {kernel = @kernel} : () -> ()
  memref.copy %kept, %out : memref<16xf32, "L1"> to memref<16xf32>
  return
}
