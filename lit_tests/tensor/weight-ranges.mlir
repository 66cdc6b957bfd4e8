// RUN: memplan-opt %s -p simplify,fuse | filecheck %s --check-prefix FUSE
// RUN: memplan-opt %s -p 'simplify,fuse,narrow-weights{weights=f16},fold-constants' | filecheck %s --check-prefix F16

// A parameter scale is folded into the weights with an overflow check. In f16, each column then has a scale.
// FUSE-LABEL: @param_scale(
// FUSE:       cf.assert {{.*}}expected finite weights after folding
// FUSE:       "reduction"
// F16:        func.call @param_scale_initialiser({{.*}} -> (tensor<8xf32>, tensor<8x32xf16>
func.func @param_scale(%x: tensor<32xf32>, %w: tensor<32x8xf32> {memory.param}, %scale: tensor<8xf32> {memory.param}) -> tensor<8xf32> {
  %zeros = arith.constant dense<0.0> : tensor<8xf32>
  %product = linalg.vecmat ins(%x, %w : tensor<32xf32>, tensor<32x8xf32>) outs(%zeros : tensor<8xf32>) -> tensor<8xf32>
  %y = linalg.mul ins(%product, %scale : tensor<8xf32>, tensor<8xf32>) outs(%zeros : tensor<8xf32>) -> tensor<8xf32>
  func.return %y : tensor<8xf32>
}

// An extreme scale is not folded. The unscaled weights must be in f16's range.
// FUSE-LABEL: @extreme_scale(
// FUSE-NOT:   cf.assert
// FUSE:       "reduction"
// FUSE:       arith.constant 1.0{{.*}}e+30
// F16:        func.func private @extreme_scale_initialiser(
// F16:        cf.assert {{.*}}largest magnitude in a matrix of f16 weights
func.func @extreme_scale(%x: tensor<32xf32>, %w: tensor<32x8xf32> {memory.param}) -> tensor<8xf32> {
  %zeros = arith.constant dense<0.0> : tensor<8xf32>
  %scale = arith.constant dense<1.0e30> : tensor<8xf32>
  %product = linalg.vecmat ins(%x, %w : tensor<32xf32>, tensor<32x8xf32>) outs(%zeros : tensor<8xf32>) -> tensor<8xf32>
  %y = linalg.mul ins(%product, %scale : tensor<8xf32>, tensor<8xf32>) outs(%zeros : tensor<8xf32>) -> tensor<8xf32>
  func.return %y : tensor<8xf32>
}
