// RUN: memplan-opt %s -p 'static-plan-memory{strategy=pool unknown-ops-borrow=true}' | filecheck %s
// RUN: memplan-opt %s -p 'static-plan-memory{strategy=pool unknown-ops-borrow=true plan-results=true}' | filecheck %s --check-prefix=RESULTS

// The cases of TVM's own planner. Each "test.op" stands for a kernel.

// A storage is allocated just before its first tensor, and is enlarged to fit a later one.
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
// CHECK: %[[S0:[a-z_0-9]+]] = memory.alloc_storage(32)
// CHECK-NEXT: %a = memory.alloc_tensor %[[S0]][0]
// CHECK: %[[S1:[a-z_0-9]+]] = memory.alloc_storage(40)
// CHECK-NEXT: %b = memory.alloc_tensor %[[S1]][0]
// CHECK-NOT: memory.alloc_storage
// CHECK: %c = memory.alloc_tensor %[[S0]][0]
// CHECK-NOT: memory.alloc_storage
// CHECK: %d = memory.alloc_tensor %[[S1]][0]
// CHECK-NOT: memory.alloc_storage
// CHECK: %e = memref.alloc() {memory.unplanned = "it is returned"}

// With a bound, the storages are static and the tensors keep their shapes.
func.func @bounded(%x: memref<2x?xf32> {memory.max_shape = array<i64: 2, 4>}) -> memref<?xf32> {
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %n = memref.dim %x, %c1 : memref<2x?xf32>
  %twice = arith.muli %n, %c2 : index
  %padded = arith.addi %twice, %c2 : index
  %a = memref.alloc(%n) : memref<2x?xf32>
  "test.op"(%x, %a) {exp} : (memref<2x?xf32>, memref<2x?xf32>) -> ()
  %r = memref.collapse_shape %a [[0, 1]] : memref<2x?xf32> into memref<?xf32>
  %b = memref.alloc(%twice) : memref<?xf32>
  "test.op"(%r, %b) {relu} : (memref<?xf32>, memref<?xf32>) -> ()
  %c = memref.alloc(%twice) : memref<?xf32>
  "test.op"(%b, %c) {add} : (memref<?xf32>, memref<?xf32>) -> ()
  %d = memref.alloc(%padded) : memref<?xf32>
  "test.op"(%c, %d) {pad} : (memref<?xf32>, memref<?xf32>) -> ()
  %e = memref.alloc(%padded) : memref<?xf32>
  "test.op"(%d, %e) {log} : (memref<?xf32>, memref<?xf32>) -> ()
  return %e : memref<?xf32>
}
// CHECK-LABEL: @bounded(
// CHECK: %[[S0:[a-z_0-9]+]] = memory.alloc_storage(32)
// CHECK: %a = memory.alloc_tensor %[[S0]][0] (%n) : memref<2x?xf32>
// CHECK: %[[S1:[a-z_0-9]+]] = memory.alloc_storage(40)
// CHECK: %b = memory.alloc_tensor %[[S1]][0] (%twice)
// CHECK-NOT: memory.alloc_storage
// CHECK: %c = memory.alloc_tensor %[[S0]][0] (%twice)
// CHECK-NOT: memory.alloc_storage
// CHECK: %d = memory.alloc_tensor %[[S1]][0] (%padded)
// CHECK-NOT: memory.alloc_storage
// CHECK: %e = memref.alloc(%padded)

// With only a lower bound, the sizes stay dynamic: 8n, 8n and 8n + 8.
func.func @lower_bound_only(%x: memref<2x?xf32> {memory.min_shape = array<i64: 2, 2>}) -> memref<?xf32> {
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %n = memref.dim %x, %c1 : memref<2x?xf32>
  %twice = arith.muli %n, %c2 : index
  %padded = arith.addi %twice, %c2 : index
  %a = memref.alloc(%n) : memref<2x?xf32>
  "test.op"(%x, %a) {exp} : (memref<2x?xf32>, memref<2x?xf32>) -> ()
  %r = memref.collapse_shape %a [[0, 1]] : memref<2x?xf32> into memref<?xf32>
  %b = memref.alloc(%twice) : memref<?xf32>
  "test.op"(%r, %b) {relu} : (memref<?xf32>, memref<?xf32>) -> ()
  %c = memref.alloc(%twice) : memref<?xf32>
  "test.op"(%b, %c) {add} : (memref<?xf32>, memref<?xf32>) -> ()
  %d = memref.alloc(%padded) : memref<?xf32>
  "test.op"(%c, %d) {pad} : (memref<?xf32>, memref<?xf32>) -> ()
  %e = memref.alloc(%padded) : memref<?xf32>
  "test.op"(%d, %e) {log} : (memref<?xf32>, memref<?xf32>) -> ()
  return %e : memref<?xf32>
}
// CHECK-LABEL: @lower_bound_only(
// CHECK: %[[K:[a-z_0-9]+]] = arith.constant 8 : index
// CHECK-NEXT: %[[BYTES:[a-z_0-9]+]] = arith.muli %{{.*}}, %[[K]]
// CHECK: %[[S0:[a-z_0-9]+]] = memory.alloc_storage(%[[BYTES]])
// CHECK: %a = memory.alloc_tensor %[[S0]][0]
// CHECK: %[[K:[a-z_0-9]+]] = arith.constant 8 : index
// CHECK-NEXT: %[[BYTES:[a-z_0-9]+]] = arith.muli %{{.*}}, %[[K]]
// CHECK: %[[S1:[a-z_0-9]+]] = memory.alloc_storage(%[[BYTES]])
// CHECK: %b = memory.alloc_tensor %[[S1]][0]
// CHECK-NOT: memory.alloc_storage
// CHECK: %c = memory.alloc_tensor %[[S0]][0]
// CHECK: %[[K:[a-z_0-9]+]] = arith.constant 8 : index
// CHECK-NEXT: %[[BYTES:[a-z_0-9]+]] = arith.muli %{{.*}}, %[[K]]
// CHECK-NEXT: %[[MORE:[a-z_0-9]+]] = arith.addi %[[BYTES]], %[[K]]
// CHECK: %[[S2:[a-z_0-9]+]] = memory.alloc_storage(%[[MORE]])
// CHECK: %d = memory.alloc_tensor %[[S2]][0]
// CHECK-NOT: memory.alloc_storage
// CHECK: func.return

// Each element type has a separate pool.
func.func @two_types() {
  %a = memref.alloc() : memref<2x3xf32>
  "test.op"(%a) {fill} : (memref<2x3xf32>) -> ()
  %b = memref.alloc() : memref<2x3xi32>
  "test.op"(%b) {fill} : (memref<2x3xi32>) -> ()
  return
}
// CHECK-LABEL: @two_types(
// CHECK: %[[S0:[a-z_0-9]+]] = memory.alloc_storage(24) {element_type = f32}
// CHECK: %[[S1:[a-z_0-9]+]] = memory.alloc_storage(24) {element_type = i32}

// Tensors of the same element type share a storage.
func.func @one_type() {
  %a = memref.alloc() : memref<2x3xf32>
  "test.op"(%a) {fill} : (memref<2x3xf32>) -> ()
  %b = memref.alloc() : memref<2x3xf32>
  "test.op"(%b) {fill} : (memref<2x3xf32>) -> ()
  return
}
// CHECK-LABEL: @one_type(
// CHECK: %[[S0:[a-z_0-9]+]] = memory.alloc_storage(24)
// CHECK: %a = memory.alloc_tensor %[[S0]][0]
// CHECK-NOT: memory.alloc_storage
// CHECK: %b = memory.alloc_tensor %[[S0]][0]

// An i1 takes a byte.
func.func @booleans() {
  %a = memref.alloc() : memref<2x3xi1>
  "test.op"(%a) {fill} : (memref<2x3xi1>) -> ()
  return
}
// CHECK-LABEL: @booleans(
// CHECK: %[[S0:[a-z_0-9]+]] = memory.alloc_storage(6)

// An unused buffer is still allocated.
func.func @unused() {
  %a = memref.alloc() : memref<2x3xf32>
  return
}
// CHECK-LABEL: @unused(
// CHECK: %[[S0:[a-z_0-9]+]] = memory.alloc_storage(24)

// A result is allocated before its input is released.
func.func @fan(%x: memref<2x3xf32>) {
  %y1 = memref.alloc() : memref<2x3xf32>
  "test.op"(%x, %y1) {add} : (memref<2x3xf32>, memref<2x3xf32>) -> ()
  %y2 = memref.alloc() : memref<2x3xf32>
  "test.op"(%x, %y2) {add} : (memref<2x3xf32>, memref<2x3xf32>) -> ()
  %y3 = memref.alloc() : memref<2x3xf32>
  "test.op"(%x, %y3) {add} : (memref<2x3xf32>, memref<2x3xf32>) -> ()
  %z1 = memref.alloc() : memref<2x3xf32>
  "test.op"(%y1, %z1) {add} : (memref<2x3xf32>, memref<2x3xf32>) -> ()
  %z2 = memref.alloc() : memref<2x3xf32>
  "test.op"(%y2, %z2) {add} : (memref<2x3xf32>, memref<2x3xf32>) -> ()
  %z3 = memref.alloc() : memref<2x3xf32>
  "test.op"(%y3, %z3) {add} : (memref<2x3xf32>, memref<2x3xf32>) -> ()
  "test.op"(%z1, %z2, %z3) {sink} : (memref<2x3xf32>, memref<2x3xf32>, memref<2x3xf32>) -> ()
  return
}
// CHECK-LABEL: @fan(
// CHECK: %[[S0:[a-z_0-9]+]] = memory.alloc_storage(24)
// CHECK: %y1 = memory.alloc_tensor %[[S0]][0]
// CHECK: %[[S1:[a-z_0-9]+]] = memory.alloc_storage(24)
// CHECK: %y2 = memory.alloc_tensor %[[S1]][0]
// CHECK: %[[S2:[a-z_0-9]+]] = memory.alloc_storage(24)
// CHECK: %y3 = memory.alloc_tensor %[[S2]][0]
// CHECK: %[[S3:[a-z_0-9]+]] = memory.alloc_storage(24)
// CHECK: %z1 = memory.alloc_tensor %[[S3]][0]
// CHECK-NOT: memory.alloc_storage
// CHECK: %z2 = memory.alloc_tensor %[[S0]][0]
// CHECK-NOT: memory.alloc_storage
// CHECK: %z3 = memory.alloc_tensor %[[S1]][0]

// An external function borrows its arguments.
func.func @external(%x: memref<2x3xf32>) -> memref<2x3xf32> {
  %t = memref.alloc() : memref<2x3xf32>
  func.call @kernel(%x, %t) : (memref<2x3xf32>, memref<2x3xf32>) -> ()
  %r = memref.alloc() : memref<2x3xf32>
  func.call @kernel(%t, %r) : (memref<2x3xf32>, memref<2x3xf32>) -> ()
  return %r : memref<2x3xf32>
}
// CHECK-LABEL: @external(
// CHECK: %[[S0:[a-z_0-9]+]] = memory.alloc_storage(24)
// CHECK: %t = memory.alloc_tensor %[[S0]][0]
// CHECK-NOT: memory.alloc_storage
// CHECK: %r = memref.alloc()

func.func private @kernel(memref<2x3xf32>, memref<2x3xf32>)

// Without bounds, the storage size is the expression 4mn.
func.func @unbounded(%x: memref<?x?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %n = memref.dim %x, %c0 : memref<?x?xf32>
  %m = memref.dim %x, %c1 : memref<?x?xf32>
  %a = memref.alloc(%n, %m) : memref<?x?xf32>
  "test.op"(%x, %a) {exp} : (memref<?x?xf32>, memref<?x?xf32>) -> ()
  return
}
// CHECK-LABEL: @unbounded(
// CHECK: %[[AREA:[a-z_0-9]+]] = arith.muli
// CHECK-NEXT: %[[K:[a-z_0-9]+]] = arith.constant 4 : index
// CHECK-NEXT: %[[BYTES:[a-z_0-9]+]] = arith.muli %[[AREA]], %[[K]]
// CHECK: %[[S0:[a-z_0-9]+]] = memory.alloc_storage(%[[BYTES]])
// CHECK: %a = memory.alloc_tensor %[[S0]][0] (%n, %m)

// Views of arguments and a result need no storage.
func.func @only_a_result(%x: memref<2x4xf32>, %y: memref<2x4xf32>) -> memref<8xf32> {
  %flat_x = memref.collapse_shape %x [[0, 1]] : memref<2x4xf32> into memref<8xf32>
  %flat_y = memref.collapse_shape %y [[0, 1]] : memref<2x4xf32> into memref<8xf32>
  %r = memref.alloc() : memref<8xf32>
  "test.op"(%flat_x, %flat_y, %r) {add} : (memref<8xf32>, memref<8xf32>, memref<8xf32>) -> ()
  return %r : memref<8xf32>
}
// CHECK-LABEL: @only_a_result(
// CHECK-NOT: memory.alloc_storage
// CHECK: func.return

// Each function has its own pools.
func.func @eight() {
  %a = memref.alloc() : memref<8xf32>
  "test.op"(%a) {fill} : (memref<8xf32>) -> ()
  return
}
// CHECK-LABEL: @eight(
// CHECK: %[[S0:[a-z_0-9]+]] = memory.alloc_storage(32)

// The second function does not reuse the first one's storages.
func.func @ten() {
  %a = memref.alloc() : memref<10xf32>
  "test.op"(%a) {fill} : (memref<10xf32>) -> ()
  return
}
// CHECK-LABEL: @ten(
// CHECK: %[[S0:[a-z_0-9]+]] = memory.alloc_storage(40)

// n - m is largest at the smallest m.
func.func @difference(%x: memref<?x?xf32> {memory.max_shape = array<i64: 20, 5>}) -> memref<?x?x?xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %n = memref.dim %x, %c0 : memref<?x?xf32>
  %m = memref.dim %x, %c1 : memref<?x?xf32>
  %less = arith.subi %n, %m : index
  %k = arith.maxsi %less, %c1 : index
  %a = memref.alloc(%n, %m, %k) : memref<?x?x?xf32>
  "test.op"(%x, %a) {exp} : (memref<?x?xf32>, memref<?x?x?xf32>) -> ()
  %b = memref.alloc(%n, %m, %k) : memref<?x?x?xf32>
  "test.op"(%a, %b) {exp} : (memref<?x?x?xf32>, memref<?x?x?xf32>) -> ()
  %c = memref.alloc(%n, %m, %k) : memref<?x?x?xf32>
  "test.op"(%b, %c) {exp} : (memref<?x?x?xf32>, memref<?x?x?xf32>) -> ()
  return %c : memref<?x?x?xf32>
}
// CHECK-LABEL: @difference(
// CHECK: %[[S0:[a-z_0-9]+]] = memory.alloc_storage(8000)
// CHECK: %[[S1:[a-z_0-9]+]] = memory.alloc_storage(8000)
// CHECK-NOT: memory.alloc_storage
// CHECK: func.return

// The bound is on a scalar argument. A planned result has a dedicated storage.
func.func @scalar(%x: memref<?xf32>, %n: index {memory.range = array<i64: 0, 20>}) -> memref<?xf32> {
  %a = memref.alloc(%n) : memref<?xf32>
  "test.op"(%x, %a) {exp} : (memref<?xf32>, memref<?xf32>) -> ()
  %b = memref.alloc(%n) : memref<?xf32>
  "test.op"(%a, %b) {exp} : (memref<?xf32>, memref<?xf32>) -> ()
  %c = memref.alloc(%n) : memref<?xf32>
  "test.op"(%b, %c) {exp} : (memref<?xf32>, memref<?xf32>) -> ()
  return %c : memref<?xf32>
}
// CHECK-LABEL: @scalar(
// CHECK: %[[S0:[a-z_0-9]+]] = memory.alloc_storage(80)
// CHECK: %[[S1:[a-z_0-9]+]] = memory.alloc_storage(80)
// CHECK-NOT: memory.alloc_storage
// CHECK: func.return
// RESULTS-LABEL: @scalar(
// RESULTS: %[[S0:[a-z_0-9]+]] = memory.alloc_storage(80)
// RESULTS: %[[S1:[a-z_0-9]+]] = memory.alloc_storage(80)
// RESULTS: %[[S2:[a-z_0-9]+]] = memory.alloc_storage(80)
// RESULTS-NEXT: %c = memory.alloc_tensor %[[S2]][0] (%n)

// With n at most 20 and m unbounded, there are three storages of 80m bytes.
func.func @half_bounded(%x: memref<?x?xf32>, %n: index {memory.range = array<i64: 0, 20>}) -> memref<?x?xf32> {
  %c1 = arith.constant 1 : index
  %m = memref.dim %x, %c1 : memref<?x?xf32>
  %a = memref.alloc(%n, %m) : memref<?x?xf32>
  "test.op"(%x, %a) {exp} : (memref<?x?xf32>, memref<?x?xf32>) -> ()
  %b = memref.alloc(%n, %m) : memref<?x?xf32>
  "test.op"(%a, %b) {exp} : (memref<?x?xf32>, memref<?x?xf32>) -> ()
  %c = memref.alloc(%n, %m) : memref<?x?xf32>
  "test.op"(%b, %c) {exp} : (memref<?x?xf32>, memref<?x?xf32>) -> ()
  %d = memref.alloc(%n, %m) : memref<?x?xf32>
  "test.op"(%c, %d) {exp} : (memref<?x?xf32>, memref<?x?xf32>) -> ()
  return %d : memref<?x?xf32>
}
// RESULTS-LABEL: @half_bounded(
// RESULTS: %[[K:[a-z_0-9]+]] = arith.constant 80 : index
// RESULTS-NEXT: %[[BYTES:[a-z_0-9]+]] = arith.muli %{{.*}}, %[[K]]
// RESULTS: %[[S0:[a-z_0-9]+]] = memory.alloc_storage(%[[BYTES]])
// RESULTS: %[[K:[a-z_0-9]+]] = arith.constant 80 : index
// RESULTS-NEXT: %[[BYTES:[a-z_0-9]+]] = arith.muli %{{.*}}, %[[K]]
// RESULTS: %[[S1:[a-z_0-9]+]] = memory.alloc_storage(%[[BYTES]])
// RESULTS-NOT: memory.alloc_storage
// RESULTS: %c = memory.alloc_tensor %[[S0]][0]
// RESULTS: %[[K:[a-z_0-9]+]] = arith.constant 80 : index
// RESULTS-NEXT: %[[BYTES:[a-z_0-9]+]] = arith.muli %{{.*}}, %[[K]]
// RESULTS: %[[S2:[a-z_0-9]+]] = memory.alloc_storage(%[[BYTES]])
// RESULTS: %d = memory.alloc_tensor %[[S2]][0]

// A view keeps its entire source buffer live.
func.func @view() {
  %x = memref.alloc() : memref<16x16xf32>
  "test.op"(%x) {fill} : (memref<16x16xf32>) -> ()
  %v = memref.reinterpret_cast %x to offset: [0], sizes: [128], strides: [1] : memref<16x16xf32> to memref<128xf32>
  %y = memref.alloc() : memref<128xf32>
  "test.op"(%v, %y) {exp} : (memref<128xf32>, memref<128xf32>) -> ()
  return
}
// CHECK-LABEL: @view(
// CHECK: %[[S0:[a-z_0-9]+]] = memory.alloc_storage(1024)
// CHECK: %x = memory.alloc_tensor %[[S0]][0]
// CHECK: %[[S1:[a-z_0-9]+]] = memory.alloc_storage(512)
// CHECK: %y = memory.alloc_tensor %[[S1]][0]
