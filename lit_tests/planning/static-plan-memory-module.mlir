// RUN: memplan-opt %s -p 'static-plan-memory{spaces="global bank=256"},kill-after-last-use,verify-memory-plan' | filecheck %s

// A module's body is planned as a function's is, here in two banks.
// CHECK-NOT:  func.func
// CHECK:      memory.alloc_storage(320) {{.*}}alignment = 256
// CHECK-DAG:  memory.alloc_tensor %arena[0]
// CHECK-DAG:  memory.alloc_tensor %arena[256]
// CHECK:      memory.kill_object
%a = memref.alloc() {memory.different_banks = "pair"} : memref<16xf32>
%b = memref.alloc() {memory.different_banks = "pair"} : memref<16xf32>
memref.copy %a, %b : memref<16xf32> to memref<16xf32>
