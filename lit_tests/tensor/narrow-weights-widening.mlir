// RUN: memplan-opt %s -p narrow-weights | filecheck %s
// RUN: memplan-opt %s -p 'narrow-weights{weights=int8}' | filecheck %s --check-prefix INT8

// The extension of f16 weights is fused into the contraction.
// CHECK-LABEL: @f16_weights(
// CHECK-NEXT: linalg.generic {{.*}} ins(%x, %w : tensor<32xf32>, tensor<32x8xf16>)
// CHECK-NEXT: ^bb
// CHECK-NEXT: arith.extf
func.func @f16_weights(%x: tensor<32xf32>, %w: tensor<32x8xf16> {memory.param}, %initial: tensor<8xf32>) -> tensor<8xf32> {
  %empty = tensor.empty() : tensor<32x8xf32>
  %wide = linalg.map ins(%w : tensor<32x8xf16>) outs(%empty : tensor<32x8xf32>) (%weight: f16, %old: f32) {
    %extended = arith.extf %weight : f16 to f32
    linalg.yield %extended : f32
  }
  %y = linalg.vecmat ins(%x, %wide : tensor<32xf32>, tensor<32x8xf32>) outs(%initial : tensor<8xf32>) -> tensor<8xf32>
  func.return %y : tensor<8xf32>
}

// Weights that the model quantized stay bytes, and are dequantized in the contraction.
// CHECK-LABEL: @quantized_weights(
// CHECK-NOT:  tensor.empty() : tensor<32x8xf32>
// CHECK:      linalg.generic {{.*}} ins(%x, %{{.*}} : tensor<32xf32>, tensor<8x32xi8>)
// CHECK:      arith.sitofp
func.func @quantized_weights(%x: tensor<32xf32>, %w: tensor<32x8xi8> {memory.param}, %initial: tensor<8xf32>) -> tensor<8xf32> {
  %scale = arith.constant 0.5 : f32
  %empty = tensor.empty() : tensor<32x8xf32>
  %wide = linalg.map ins(%w : tensor<32x8xi8>) outs(%empty : tensor<32x8xf32>) (%code: i8, %old: f32) {
    %converted = arith.sitofp %code : i8 to f32
    %weight = arith.mulf %converted, %scale : f32
    linalg.yield %weight : f32
  }
  %y = linalg.vecmat ins(%x, %wide : tensor<32xf32>, tensor<32x8xf32>) outs(%initial : tensor<8xf32>) -> tensor<8xf32>
  func.return %y : tensor<8xf32>
}

// A factor without `memory.param` is not rounded.
// INT8-LABEL: @not_a_parameter(
// INT8-NEXT:  ins(%x, %w : tensor<32xf32>, tensor<32x8xf32>)
func.func @not_a_parameter(%x: tensor<32xf32>, %w: tensor<32x8xf32>, %initial: tensor<8xf32>) -> tensor<8xf32> {
  %y = linalg.vecmat ins(%x, %w : tensor<32xf32>, tensor<32x8xf32>) outs(%initial : tensor<8xf32>) -> tensor<8xf32>
  func.return %y : tensor<8xf32>
}

// A reduction of fewer than 8 terms is not quantized.
// INT8-LABEL: @short_reduction(
// INT8-NEXT:  ins(%x, %w : tensor<4xf32>, tensor<4x8xf32>)
func.func @short_reduction(%x: tensor<4xf32>, %w: tensor<4x8xf32> {memory.param}, %initial: tensor<8xf32>) -> tensor<8xf32> {
  %y = linalg.vecmat ins(%x, %w : tensor<4xf32>, tensor<4x8xf32>) outs(%initial : tensor<8xf32>) -> tensor<8xf32>
  func.return %y : tensor<8xf32>
}
