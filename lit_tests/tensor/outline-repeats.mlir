// RUN: memplan-opt %s -p 'outline-repeats{least-ops=4},fold-constants' | filecheck %s
// RUN: memplan-opt %s -p outline-repeats | filecheck %s --check-prefix SHORT

// SHORT-NOT: func.call
// Each call's weights are folded outside the layer.
// CHECK-LABEL: @main(
// CHECK-NEXT: %[[R0:.*]] = func.call @main_layer_initialiser(%w0)
// CHECK-NEXT: %[[X1:.*]] = func.call @main_layer(%x0, %[[R0]])
// CHECK-NEXT: %[[R1:.*]] = func.call @main_layer_initialiser(%w1)
// CHECK-NEXT: func.call @main_layer(%[[X1]], %[[R1]])
// CHECK:      func.func private @main_layer({{.*}} {memory.param}) {{.*}} attributes {memory.repeated}
// CHECK-NOT:  linalg.sqrt
// CHECK:      linalg.matmul
func.func @main(%x0: tensor<8x8xf32>, %w0: tensor<8x8xf32> {memory.param}, %w1: tensor<8x8xf32> {memory.param}, %w2: tensor<8x8xf32> {memory.param}, %w3: tensor<8x8xf32> {memory.param}) -> tensor<8x8xf32> {
  %e = tensor.empty() : tensor<8x8xf32>
  %r0 = linalg.sqrt ins(%w0 : tensor<8x8xf32>) outs(%e : tensor<8x8xf32>) -> tensor<8x8xf32>
  %y0 = linalg.exp ins(%x0 : tensor<8x8xf32>) outs(%e : tensor<8x8xf32>) -> tensor<8x8xf32>
  %x1 = linalg.matmul ins(%y0, %r0 : tensor<8x8xf32>, tensor<8x8xf32>) outs(%x0 : tensor<8x8xf32>) -> tensor<8x8xf32>
  %r1 = linalg.sqrt ins(%w1 : tensor<8x8xf32>) outs(%e : tensor<8x8xf32>) -> tensor<8x8xf32>
  %y1 = linalg.exp ins(%x1 : tensor<8x8xf32>) outs(%e : tensor<8x8xf32>) -> tensor<8x8xf32>
  %x2 = linalg.matmul ins(%y1, %r1 : tensor<8x8xf32>, tensor<8x8xf32>) outs(%x1 : tensor<8x8xf32>) -> tensor<8x8xf32>
  %r2 = linalg.sqrt ins(%w2 : tensor<8x8xf32>) outs(%e : tensor<8x8xf32>) -> tensor<8x8xf32>
  %y2 = linalg.exp ins(%x2 : tensor<8x8xf32>) outs(%e : tensor<8x8xf32>) -> tensor<8x8xf32>
  %x3 = linalg.matmul ins(%y2, %r2 : tensor<8x8xf32>, tensor<8x8xf32>) outs(%x2 : tensor<8x8xf32>) -> tensor<8x8xf32>
  %r3 = linalg.sqrt ins(%w3 : tensor<8x8xf32>) outs(%e : tensor<8x8xf32>) -> tensor<8x8xf32>
  %y3 = linalg.exp ins(%x3 : tensor<8x8xf32>) outs(%e : tensor<8x8xf32>) -> tensor<8x8xf32>
  %x4 = linalg.matmul ins(%y3, %r3 : tensor<8x8xf32>, tensor<8x8xf32>) outs(%x3 : tensor<8x8xf32>) -> tensor<8x8xf32>
  return %x4 : tensor<8x8xf32>
}

// The ops repeat, but the last layer reads a result of the first, so nothing is outlined.
// CHECK-LABEL: @crossed(
// CHECK-NOT:  @crossed_layer
func.func @crossed(%x0: tensor<8x8xf32>, %w0: tensor<8x8xf32> {memory.param}, %w1: tensor<8x8xf32> {memory.param}, %w2: tensor<8x8xf32> {memory.param}, %w3: tensor<8x8xf32> {memory.param}) -> tensor<8x8xf32> {
  %e = tensor.empty() : tensor<8x8xf32>
  %r0 = linalg.sqrt ins(%w0 : tensor<8x8xf32>) outs(%e : tensor<8x8xf32>) -> tensor<8x8xf32>
  %y0 = linalg.exp ins(%x0 : tensor<8x8xf32>) outs(%e : tensor<8x8xf32>) -> tensor<8x8xf32>
  %x1 = linalg.matmul ins(%y0, %r0 : tensor<8x8xf32>, tensor<8x8xf32>) outs(%x0 : tensor<8x8xf32>) -> tensor<8x8xf32>
  %r1 = linalg.sqrt ins(%w1 : tensor<8x8xf32>) outs(%e : tensor<8x8xf32>) -> tensor<8x8xf32>
  %y1 = linalg.exp ins(%x1 : tensor<8x8xf32>) outs(%e : tensor<8x8xf32>) -> tensor<8x8xf32>
  %x2 = linalg.matmul ins(%y1, %r1 : tensor<8x8xf32>, tensor<8x8xf32>) outs(%x1 : tensor<8x8xf32>) -> tensor<8x8xf32>
  %r2 = linalg.sqrt ins(%w2 : tensor<8x8xf32>) outs(%e : tensor<8x8xf32>) -> tensor<8x8xf32>
  %y2 = linalg.exp ins(%x2 : tensor<8x8xf32>) outs(%e : tensor<8x8xf32>) -> tensor<8x8xf32>
  %x3 = linalg.matmul ins(%y2, %r2 : tensor<8x8xf32>, tensor<8x8xf32>) outs(%x2 : tensor<8x8xf32>) -> tensor<8x8xf32>
  %r3 = linalg.sqrt ins(%w3 : tensor<8x8xf32>) outs(%e : tensor<8x8xf32>) -> tensor<8x8xf32>
  %y3 = linalg.exp ins(%x3 : tensor<8x8xf32>) outs(%e : tensor<8x8xf32>) -> tensor<8x8xf32>
  %x4 = linalg.matmul ins(%y3, %r0 : tensor<8x8xf32>, tensor<8x8xf32>) outs(%x3 : tensor<8x8xf32>) -> tensor<8x8xf32>
  return %x4 : tensor<8x8xf32>
}
