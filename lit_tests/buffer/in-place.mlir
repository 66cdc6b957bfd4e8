// RUN: memplan-opt %s -p in-place | filecheck %s
// RUN: memplan-opt %s -p in-place,in-place | filecheck %s

// CHECK-LABEL: @dying
// CHECK:      %a = memref.alloc
// CHECK-NOT:  memref.alloc
// CHECK:      return %a
func.func @dying(%x: memref<4x4xf32>) -> memref<4x4xf32> {
  %a = memref.alloc() : memref<4x4xf32>
  linalg.exp ins(%x : memref<4x4xf32>) outs(%a : memref<4x4xf32>)
  %b = memref.alloc() : memref<4x4xf32>
  linalg.tanh ins(%a : memref<4x4xf32>) outs(%b : memref<4x4xf32>)
  return %b : memref<4x4xf32>
}

// CHECK-LABEL: @moving
// CHECK-COUNT-2: memref.alloc
func.func @moving(%x: memref<4x4xf32>) -> memref<4x4xf32> {
  %a = memref.alloc() : memref<4x4xf32>
  linalg.exp ins(%x : memref<4x4xf32>) outs(%a : memref<4x4xf32>)
  %b = memref.alloc() : memref<4x4xf32>
  linalg.transpose ins(%a : memref<4x4xf32>) outs(%b : memref<4x4xf32>) permutation = [1, 0]
  return %b : memref<4x4xf32>
}

// CHECK-LABEL: @part
// CHECK:      %[[PART:.*]] = memref.subview %{{.*}}[4] [4] [1]
// CHECK-NEXT: linalg.generic {{.*}} outs(%[[PART]]
// CHECK-NOT:  memref.copy
func.func @part(%x: memref<4xf32>) -> memref<8xf32> {
  %a = memref.alloc() : memref<4xf32>
  linalg.exp ins(%x : memref<4xf32>) outs(%a : memref<4xf32>)
  %whole = memref.alloc() : memref<8xf32>
  %upper = memref.subview %whole[4] [4] [1] : memref<8xf32> to memref<4xf32, strided<[1], offset: 4>>
  memref.copy %a, %upper : memref<4xf32> to memref<4xf32, strided<[1], offset: 4>>
  return %whole : memref<8xf32>
}

// The copy keeps the old values, which are read after the source has changed.
// CHECK-LABEL: @saved
// CHECK:      memref.copy
func.func @saved(%x: memref<4xf32>, %y: memref<4xf32>) {
  %a = memref.alloc() : memref<4xf32>
  %old = memref.alloc() : memref<4xf32>
  linalg.exp ins(%x : memref<4xf32>) outs(%a : memref<4xf32>)
  memref.copy %a, %old : memref<4xf32> to memref<4xf32>
  linalg.tanh ins(%a : memref<4xf32>) outs(%a : memref<4xf32>)
  linalg.add ins(%a, %old : memref<4xf32>, memref<4xf32>) outs(%y : memref<4xf32>)
  return
}

// Ops that write the same buffer can be fused into one kernel, so they share one subview.
// CHECK-LABEL: @one_view
// CHECK:      %[[PART:.*]] = memref.subview
// CHECK-NOT:  memref.subview
// CHECK-COUNT-3: outs(%[[PART]] :
func.func @one_view(%x: memref<4x4xf32>, %w: memref<4xf32>) -> memref<8xf32> {
  %zero = arith.constant 0.0 : f32
  %a = memref.alloc() : memref<4xf32>
  linalg.fill ins(%zero : f32) outs(%a : memref<4xf32>)
  linalg.matvec ins(%x, %w : memref<4x4xf32>, memref<4xf32>) outs(%a : memref<4xf32>)
  linalg.abs ins(%a : memref<4xf32>) outs(%a : memref<4xf32>)
  %whole = memref.alloc() : memref<8xf32>
  %upper = memref.subview %whole[4] [4] [1] : memref<8xf32> to memref<4xf32, strided<[1], offset: 4>>
  memref.copy %a, %upper : memref<4xf32> to memref<4xf32, strided<[1], offset: 4>>
  return %whole : memref<8xf32>
}
