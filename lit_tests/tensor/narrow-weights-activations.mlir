// RUN: memplan-opt %s -p 'narrow-weights{weights=int4 integer_unit=avx2}' | filecheck %s --check-prefix PAIRS
// RUN: memplan-opt %s -p 'narrow-weights{weights=int8 integer_unit=avx2}' | filecheck %s --check-prefix PAIRS
// RUN: memplan-opt %s -p 'narrow-weights{weights=int4}' | filecheck %s

// With a dot product of 16-bit pairs the activations are rounded too, once for both products.
// PAIRS:     tensor.empty() : tensor<16x1x16x2xi16>
// PAIRS-NOT: tensor.empty() : tensor<16x1x16x2xi16>
// CHECK-NOT: xi16
func.func @main(%x: tensor<16x32xf32>, %v: tensor<32x128xf32> {memory.param},
                %w: tensor<32x128xf32> {memory.param}, %start: tensor<16x128xf32>) -> tensor<16x128xf32> {
  %y = linalg.matmul ins(%x, %v : tensor<16x32xf32>, tensor<32x128xf32>) outs(%start : tensor<16x128xf32>) -> tensor<16x128xf32>
  %z = linalg.matmul ins(%x, %w : tensor<16x32xf32>, tensor<32x128xf32>) outs(%y : tensor<16x128xf32>) -> tensor<16x128xf32>
  func.return %z : tensor<16x128xf32>
}
