// RUN: memplan-opt %s -p 'static-plan-memory{strategy=pool unknown-ops-borrow=true},lower-alloc-tensor,kill-after-last-use' | filecheck %s

// A storage is killed after its last alloc_tensor. Arguments and results are never killed.
func.func @chain(%x: memref<2x4xf32>) -> memref<10xf32> {
  %a = memref.alloc() : memref<2x4xf32>
  "test.op"(%x, %a) {exp} : (memref<2x4xf32>, memref<2x4xf32>) -> ()
  %r = memref.collapse_shape %a [[0, 1]] : memref<2x4xf32> into memref<8xf32>
  %b = memref.alloc() : memref<8xf32>
  "test.op"(%r, %b) {relu} : (memref<8xf32>, memref<8xf32>) -> ()
  %c = memref.alloc() : memref<8xf32>
  "test.op"(%b, %c) {add} : (memref<8xf32>, memref<8xf32>) -> ()
  %d = memref.alloc() : memref<10xf32>
  "test.op"(%c, %d) {pad} : (memref<8xf32>, memref<10xf32>) -> ()
  %e = memref.alloc() : memref<10xf32>
  "test.op"(%d, %e) {log} : (memref<10xf32>, memref<10xf32>) -> ()
  return %e : memref<10xf32>
}
// CHECK-LABEL: @chain(
// CHECK-NEXT: %[[S0:[a-z_0-9]+]] = memory.alloc_storage(32)
// CHECK-NEXT: %a = memory.alloc_tensor %[[S0]][0]
// CHECK-NEXT: "test.op"({{.*}}) {exp
// CHECK-NEXT: %r = memref.collapse_shape %a
// CHECK-NEXT: memory.kill_object %a :
// CHECK-NEXT: %[[S1:[a-z_0-9]+]] = memory.alloc_storage(40)
// CHECK-NEXT: %b = memory.alloc_tensor %[[S1]][0]
// CHECK-NEXT: "test.op"({{.*}}) {relu
// CHECK-NEXT: memory.kill_object %r :
// CHECK-NEXT: %c = memory.alloc_tensor %[[S0]][0]
// CHECK-NEXT: memory.kill_object %[[S0]] :
// CHECK-NEXT: "test.op"({{.*}}) {add
// CHECK-NEXT: memory.kill_object %b :
// CHECK-NEXT: %d = memory.alloc_tensor %[[S1]][0]
// CHECK-NEXT: memory.kill_object %[[S1]] :
// CHECK-NEXT: "test.op"({{.*}}) {pad
// CHECK-NEXT: memory.kill_object %c :
// CHECK-NEXT: %[[S2:[a-z_0-9]+]] = memory.alloc_storage(40)
// CHECK-NEXT: %e = memory.alloc_tensor %[[S2]][0]
// CHECK-NEXT: memory.kill_object %[[S2]] :
// CHECK-NEXT: "test.op"({{.*}}) {log
// CHECK-NEXT: memory.kill_object %d :
// CHECK-NEXT: func.return %e
