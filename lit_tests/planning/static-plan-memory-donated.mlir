// RUN: memplan-opt %s -p 'static-plan-memory,verify-memory-plan{leaks=false}' | filecheck %s
// RUN: memplan-opt %s -p 'static-plan-memory,static-plan-memory' | filecheck %s

// The second buffer is allocated after the input's last use. The third needs a larger alignment.
// CHECK-LABEL: @main(
// CHECK-SAME:  %[[GIVEN:.*]]: !memory.storage {memory.donated = memref<64xf32>}
// CHECK:       %arena = memory.alloc_storage(256)
// CHECK:       %x = memory.alloc_tensor %[[GIVEN]][0] : memref<64xf32>
// CHECK:       %a = memory.alloc_tensor %arena[0] : memref<64xf32>
// CHECK:       %b = memory.alloc_tensor %[[GIVEN]][0] : memref<64xf32>
// CHECK:       %c = memory.alloc_tensor %arena[0] : memref<4xf64>
func.func @main(%x: memref<64xf32> {memory.donated}, %y: memref<64xf32>, %z: memref<4xf64>) {
  %a = memref.alloc() : memref<64xf32>
  linalg.exp ins(%x : memref<64xf32>) outs(%a : memref<64xf32>)
  %b = memref.alloc() : memref<64xf32>
  linalg.exp ins(%a : memref<64xf32>) outs(%b : memref<64xf32>)
  linalg.exp ins(%b : memref<64xf32>) outs(%y : memref<64xf32>)
  %c = memref.alloc() : memref<4xf64>
  linalg.exp ins(%z : memref<4xf64>) outs(%c : memref<4xf64>)
  linalg.exp ins(%c : memref<4xf64>) outs(%z : memref<4xf64>)
  return
}
