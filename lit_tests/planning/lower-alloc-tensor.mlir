// RUN: memplan-opt %s -p lower-alloc-tensor,lower-alloc-tensor | memplan-opt | filecheck %s

func.func @own_storage(%n: index) -> memref<?x3xf32> {
  %a = memref.alloc() {alignment = 128 : i64} : memref<2x3xi1, 1>
  %b = memref.alloc(%n) : memref<?x3xf32>
  memref.dealloc %a : memref<2x3xi1, 1>
  return %b : memref<?x3xf32>
}
// CHECK-LABEL: @own_storage(
// CHECK-NEXT: %[[S:.*]] = memory.alloc_storage(6) {alignment = 128 : i64, scope = "1", element_type = i1}
// CHECK-NEXT: %a = memory.alloc_tensor %[[S]][0] {alignment = 128 : i64}
// CHECK: %[[ROW:.*]] = arith.constant 12 : index
// CHECK-NEXT: arith.muli %n, %[[ROW]]
// CHECK: %b = memory.alloc_tensor %{{.*}}[0] (%n)
// CHECK-NEXT: func.return %b

// The dealloc of a callee's result is removed, since a kill will release that buffer.
func.func @frees_a_result(%n: index) {
  %r = func.call @own_storage(%n) : (index) -> memref<?x3xf32>
  memref.dealloc %r : memref<?x3xf32>
  return
}
// CHECK-LABEL: @frees_a_result(
// CHECK-NEXT: func.call
// CHECK-NEXT: func.return

// The dealloc may free the argument, so it is kept, and %a remains a memref.alloc.
func.func @may_free_an_argument(%c: i1, %given: memref<4xf32>) {
  %a = memref.alloc() : memref<4xf32>
  %either = arith.select %c, %a, %given : memref<4xf32>
  memref.dealloc %either : memref<4xf32>
  return
}
// CHECK-LABEL: @may_free_an_argument(
// CHECK-NEXT: %a = memref.alloc()
// CHECK: memref.dealloc %either
