// RUN: memplan-opt %s -p fuse | filecheck %s
// RUN: memplan-opt %s -p fuse,fuse | filecheck %s

// A chain of elementwise ops becomes one op.
// CHECK-LABEL: @chain
// CHECK:      linalg.generic
// CHECK-NEXT: ^bb
// CHECK-NEXT: math.exp
// CHECK-NEXT: arith.mulf
// CHECK-NOT:  linalg.generic
func.func @chain(%x: tensor<9xf32>) -> tensor<9xf32> {
  %e = tensor.empty() : tensor<9xf32>
  %a = linalg.exp ins(%x : tensor<9xf32>) outs(%e : tensor<9xf32>) -> tensor<9xf32>
  %y = linalg.mul ins(%a, %a : tensor<9xf32>, tensor<9xf32>) outs(%e : tensor<9xf32>) -> tensor<9xf32>
  return %y : tensor<9xf32>
}

// The residual becomes the accumulator's initial value, and tanh updates the result in place.
// CHECK-LABEL: @epilogue
// CHECK:      %[[START:.*]] = linalg.generic {{.*}} ins(%skip
// CHECK:      %[[SUM:.*]] = linalg.generic {{.*}} ins(%x, %w {{.*}} outs(%[[START]]
// CHECK:      linalg.generic {{.*}}} outs(%[[SUM]]
// CHECK-NEXT: ^bb
// CHECK-NEXT: math.tanh
func.func @epilogue(%x: tensor<4x4xf32>, %w: tensor<4x4xf32>, %skip: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %zero = arith.constant 0.0 : f32
  %e = tensor.empty() : tensor<4x4xf32>
  %z = linalg.fill ins(%zero : f32) outs(%e : tensor<4x4xf32>) -> tensor<4x4xf32>
  %p = linalg.matmul ins(%x, %w : tensor<4x4xf32>, tensor<4x4xf32>) outs(%z : tensor<4x4xf32>) -> tensor<4x4xf32>
  %s = linalg.add ins(%p, %skip : tensor<4x4xf32>, tensor<4x4xf32>) outs(%e : tensor<4x4xf32>) -> tensor<4x4xf32>
  %y = linalg.tanh ins(%s : tensor<4x4xf32>) outs(%e : tensor<4x4xf32>) -> tensor<4x4xf32>
  return %y : tensor<4x4xf32>
}

// A factor is not fused into a contraction, which would recompute it for every column.
// CHECK-LABEL: @factor
// CHECK:      linalg.exp
// CHECK-NEXT: linalg.matmul
func.func @factor(%x: tensor<4x4xf32>, %z: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %e = tensor.empty() : tensor<4x4xf32>
  %a = linalg.exp ins(%x : tensor<4x4xf32>) outs(%e : tensor<4x4xf32>) -> tensor<4x4xf32>
  %y = linalg.matmul ins(%a, %x : tensor<4x4xf32>, tensor<4x4xf32>) outs(%z : tensor<4x4xf32>) -> tensor<4x4xf32>
  return %y : tensor<4x4xf32>
}
