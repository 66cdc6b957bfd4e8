// RUN: memplan-opt %s -p static-plan-memory | filecheck %s
// RUN: memplan-opt %s -p static-plan-memory,static-plan-memory | memplan-opt | filecheck %s

func.func private @floats(memref<2x3xf32>)
func.func private @integers(memref<2x3xi32>)
func.func private @rows(memref<?xf32>, memref<2x3xf32>)

// Element types share the arena, allocations sink to their first use, and deallocs are removed.
func.func @static() {
  %a = memref.alloc() : memref<2x3xf32>
  %b = memref.alloc() : memref<2x3xi32>
  func.call @floats(%a) : (memref<2x3xf32>) -> ()
  func.call @integers(%b) : (memref<2x3xi32>) -> ()
  memref.dealloc %a : memref<2x3xf32>
  memref.dealloc %b : memref<2x3xi32>
  return
}
// CHECK-LABEL: @static(
// CHECK-NEXT: %arena = memory.alloc_storage(24) {memory.arena}
// CHECK-NEXT: %a = memory.alloc_tensor %arena[0] : memref<2x3xf32>
// CHECK-NEXT: func.call @floats(%a)
// CHECK-NEXT: %b = memory.alloc_tensor %arena[0] : memref<2x3xi32>
// CHECK-NEXT: func.call @integers(%b)
// CHECK-NEXT: func.return

// An unbounded buffer is placed above the static ones. A data-dependent size stays unplanned.
func.func @dynamic(%n: index, %counts: memref<index>) {
  %fixed = memref.alloc() : memref<2x3xf32>
  %band = memref.alloc(%n) : memref<?xf32>
  func.call @rows(%band, %fixed) : (memref<?xf32>, memref<2x3xf32>) -> ()
  %count = memref.load %counts[] : memref<index>
  %late = memref.alloc(%count) : memref<?xf32>
  func.call @rows(%late, %fixed) : (memref<?xf32>, memref<2x3xf32>) -> ()
  memref.dealloc %late : memref<?xf32>
  return
}
// CHECK-LABEL: @dynamic(
// CHECK: %arena = memory.alloc_storage(%{{.*}}) {memory.arena}
// CHECK: %fixed = memory.alloc_tensor %arena[0]
// CHECK-NEXT: %band = memory.alloc_tensor %arena[64] (%n)
// CHECK: %late = memref.alloc(%count) {memory.unplanned = "its size depends on computed data"}
// CHECK: memref.dealloc %late

// A callee receives its caller's arena, and the offset of its frame in that arena.
func.func private @callee() {
  %t = memref.alloc() : memref<2x3xf32>
  func.call @floats(%t) : (memref<2x3xf32>) -> ()
  return
}
func.func @caller() {
  func.call @callee() : () -> ()
  func.call @callee() : () -> ()
  return
}
// CHECK-LABEL: @callee(%arena: !memory.storage {memory.arena}, %start: index)
// CHECK-NEXT: %t = memory.alloc_tensor %arena[%start]
// CHECK-LABEL: @caller(
// CHECK-NEXT: %arena = memory.alloc_storage(24) {memory.arena}
// CHECK-NEXT: %[[START:.*]] = arith.constant 0 : index
// CHECK-NEXT: func.call @callee(%arena, %[[START]]) {memory.frames = array<i64: 24>}
// CHECK-NEXT: func.call @callee(%arena, %[[START]]) {memory.frames = array<i64: 24>}
