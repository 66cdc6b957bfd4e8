// RUN: memplan-opt %s -p 'narrow-weights{weights=f16},fold-constants' | filecheck %s --check-prefix F16
// RUN: memplan-opt %s -p 'narrow-weights{weights=bf16},fold-constants' | filecheck %s --check-prefix BFLOAT
// RUN: memplan-opt %s -p 'narrow-weights{weights=int8},fold-constants' | filecheck %s --check-prefix INT8
// RUN: memplan-opt %s -p 'narrow-weights{weights=int4},fold-constants' | filecheck %s --check-prefix INT4
// RUN: memplan-opt %s -p narrow-weights | filecheck %s --check-prefix NONE

// The initializer rounds the weights, and the contraction widens them. The default rounds nothing.
// F16:  func.call @main_initialiser(%w) : (tensor<32x8xf32>) -> tensor<8x32xf16>
// F16:  arith.extf
// BFLOAT: func.call @main_initialiser(%w) : (tensor<32x8xf32>) -> tensor<8x32xbf16>
// BFLOAT: arith.extf
// INT8: func.call @main_initialiser(%w) {{.*}}xbf16>, tensor<8x1x32xi8>)
// INT8: arith.sitofp
// INT4: func.call @main_initialiser(%w) {{.*}}xbf16>, tensor<8x1x16xi8>)
// INT4: arith.shrsi
// NONE: @main
// NONE-NOT: arith.truncf
func.func @main(%x: tensor<32xf32>, %w: tensor<32x8xf32> {memory.param}, %start: tensor<8xf32>) -> tensor<8xf32> {
  %y = linalg.vecmat ins(%x, %w : tensor<32xf32>, tensor<32x8xf32>) outs(%start : tensor<8xf32>) -> tensor<8xf32>
  func.return %y : tensor<8xf32>
}
