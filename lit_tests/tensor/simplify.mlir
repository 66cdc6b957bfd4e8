// RUN: memplan-opt %s -p simplify | filecheck %s
// RUN: memplan-opt %s -p simplify,simplify | filecheck %s

// A transpose and a broadcast are folded into their consumer's indexing maps.
// CHECK-LABEL: @copies
// CHECK-NOT:  linalg.transpose
// CHECK-NOT:  linalg.broadcast
// CHECK:      linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d1, d0)>, affine_map<(d0, d1) -> (d1)>
// CHECK-SAME: ins(%x, %bias
func.func @copies(%x: tensor<3x4xf32>, %bias: tensor<3xf32>) -> tensor<4x3xf32> {
  %e = tensor.empty() : tensor<4x3xf32>
  %t = linalg.transpose ins(%x : tensor<3x4xf32>) outs(%e : tensor<4x3xf32>) permutation = [1, 0]
  %b = linalg.broadcast ins(%bias : tensor<3xf32>) outs(%e : tensor<4x3xf32>) dimensions = [0]
  %y = linalg.add ins(%t, %b : tensor<4x3xf32>, tensor<4x3xf32>) outs(%e : tensor<4x3xf32>) -> tensor<4x3xf32>
  return %y : tensor<4x3xf32>
}

// A collapse moves from an operand to the result.
// CHECK-LABEL: @collapse
// CHECK:      linalg.generic {{.*}} ins(%x : tensor<2x6xf32>)
// CHECK:      tensor.collapse_shape
// CHECK-NEXT: return
func.func @collapse(%x: tensor<2x6xf32>) -> tensor<12xf32> {
  %flat = tensor.collapse_shape %x [[0, 1]] : tensor<2x6xf32> into tensor<12xf32>
  %e = tensor.empty() : tensor<12xf32>
  %y = linalg.exp ins(%flat : tensor<12xf32>) outs(%e : tensor<12xf32>) -> tensor<12xf32>
  return %y : tensor<12xf32>
}

// An unused result is removed, together with the ops that compute it.
// CHECK-LABEL: @unused
// CHECK-NOT:  arith.addf
// CHECK:      arith.maximumf
// CHECK-NOT:  arith.addf
func.func @unused(%x: tensor<8xf32>, %start: tensor<f32>) -> tensor<f32> {
  %sum, %top = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> ()>, affine_map<(i) -> ()>], iterator_types = ["reduction"]}
      ins(%x : tensor<8xf32>) outs(%start, %start : tensor<f32>, tensor<f32>) {
  ^bb0(%a: f32, %s: f32, %t: f32):
    %more = arith.addf %s, %a : f32
    %higher = arith.maximumf %t, %a : f32
    linalg.yield %more, %higher : f32, f32
  } -> (tensor<f32>, tensor<f32>)
  return %top : tensor<f32>
}

// A window that is mostly padding is trimmed to the data and one padding tap.
// CHECK-LABEL: @wide_window
// CHECK:      tensor.pad %x low[0] high[1]
// CHECK:      linalg.generic {{.*}} ins(%{{.*}} : tensor<8xf32>)
func.func @wide_window(%x: tensor<7xf32>, %start: tensor<f32>) -> tensor<f32> {
  %zero = arith.constant 0.0 : f32
  %padded = tensor.pad %x low[0] high[993] {
  ^bb0(%i: index):
    tensor.yield %zero : f32
  } : tensor<7xf32> to tensor<1000xf32>
  %sum = linalg.reduce { arith.addf } ins(%padded : tensor<1000xf32>) outs(%start : tensor<f32>) dimensions = [0]
  return %sum : tensor<f32>
}
