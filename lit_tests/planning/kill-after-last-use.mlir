// RUN: memplan-opt %s -p kill-after-last-use,kill-after-last-use,verify-memory-plan | memplan-opt | filecheck %s

!B = memref<8xf32>
func.func private @use(!B)
func.func private @keep(!B {memory.captures})

// A storage is killed after its last alloc_tensor, and a tensor after its last view or use.
func.func @straight(%x: memref<2x4xf32>) -> !B {
  %s = memory.alloc_storage(64)
  %a = memory.alloc_tensor %s[0] : memref<2x4xf32>
  %view = memref.collapse_shape %a [[0, 1]] : memref<2x4xf32> into !B
  %borrowed = memref.collapse_shape %x [[0, 1]] : memref<2x4xf32> into !B
  %b = memory.alloc_tensor %s[32] : !B
  linalg.add ins(%view, %borrowed : !B, !B) outs(%b : !B)
  return %b : !B
}
// CHECK-LABEL: @straight(
// CHECK:      %view = memref.collapse_shape
// CHECK-NEXT: memory.kill_object %a
// CHECK-NEXT: %borrowed =
// CHECK-NEXT: %b = memory.alloc_tensor
// CHECK-NEXT: memory.kill_object %s
// CHECK-NEXT: linalg.add
// CHECK-NEXT: memory.kill_object %view
// CHECK-NEXT: func.return %b

// A yield takes ownership of a value that is defined in its own region.
func.func @loop(%n: index) {
  %a = memref.alloc() : !B
  %r = scf.for %i = %n to %n step %n iter_args(%old = %a) -> !B {
    %new = memref.alloc() : !B
    memref.copy %old, %new : !B to !B
    scf.yield %new : !B
  }
  return
}
// CHECK-LABEL: @loop(
// CHECK:      memref.copy
// CHECK-NEXT: memory.kill_object %old
// CHECK-NEXT: scf.yield %new
// CHECK-NEXT: }
// CHECK-NEXT: memory.kill_object %a
// CHECK-NEXT: memory.kill_object %r

// The control-flow edge that bypasses the use is split to hold the kill.
func.func @jump(%c: i1) {
  %a = memref.alloc() : !B
  cf.cond_br %c, ^use, ^end
^use:
  func.call @use(%a) : (!B) -> ()
  cf.br ^end
^end:
  return
}
// CHECK-LABEL: @jump(
// CHECK:      cf.cond_br %c, ^use, ^[[EDGE:.*]]
// CHECK-NEXT: ^[[EDGE]]:
// CHECK-NEXT: memory.kill_object %a
// CHECK-NEXT: cf.br ^end
// CHECK:      func.call @use(%a)
// CHECK-NEXT: memory.kill_object %a

func.func @captured_and_freed() {
  %a = memref.alloc() : !B
  func.call @keep(%a) : (!B) -> ()
  %b = memref.alloc() : !B
  memref.dealloc %b : !B
  return
}
// CHECK-LABEL: @captured_and_freed(
// CHECK:      func.call @keep(%a)
// CHECK-NEXT: %b = memref.alloc
// CHECK-NEXT: memref.dealloc %b
// CHECK-NEXT: memory.kill_object %a
// CHECK-NEXT: func.return
