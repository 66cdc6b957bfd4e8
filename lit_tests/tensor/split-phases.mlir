// RUN: memplan-opt %s -p split-phases | filecheck %s
// RUN: memplan-opt %s -p split-phases,split-phases | filecheck %s

// CHECK-LABEL: @main(
// CHECK-NOT:  tensor.insert_slice
// A non-finite weight still gives NaN where it would multiply an inserted zero.
// CHECK:      ins(%w : tensor<2xf32>)
// CHECK:      arith.mulf
// CHECK:      ins(%x, {{.*}} outs({{.*}} : tensor<3x2xf32>)
// CHECK:      (d0 floordiv 2), (d0 mod 2)
func.func @main(%x: tensor<3xf32>, %w: tensor<2xf32>, %start: tensor<6xf32>) -> tensor<6xf32> {
  %zeros = arith.constant dense<0.0> : tensor<7xf32>
  %spread = tensor.insert_slice %x into %zeros[1] [3] [2] : tensor<3xf32> into tensor<7xf32>
  %y = linalg.conv_1d ins(%spread, %w : tensor<7xf32>, tensor<2xf32>) outs(%start : tensor<6xf32>) -> tensor<6xf32>
  func.return %y : tensor<6xf32>
}

// The convolution is unchanged if the inserted elements are not zero.
// CHECK-LABEL: @ones(
// CHECK:      tensor.insert_slice
// CHECK-NOT:  floordiv
func.func @ones(%x: tensor<3xf32>, %w: tensor<2xf32>, %start: tensor<6xf32>) -> tensor<6xf32> {
  %ones = arith.constant dense<1.0> : tensor<7xf32>
  %spread = tensor.insert_slice %x into %ones[1] [3] [2] : tensor<3xf32> into tensor<7xf32>
  %y = linalg.conv_1d ins(%spread, %w : tensor<7xf32>, tensor<2xf32>) outs(%start : tensor<6xf32>) -> tensor<6xf32>
  func.return %y : tensor<6xf32>
}

// Three taps at stride 2 give a phase of one tap and a phase of two. No weight is padded.
// CHECK-LABEL: @uneven(
// CHECK-NOT:  tensor.insert_slice
// CHECK-DAG:  ins({{.*}} : tensor<{{[0-9]+}}xi32>, tensor<1x1xi32>) outs({{.*}} : tensor<4x1xi32>)
// CHECK-DAG:  ins({{.*}} : tensor<{{[0-9]+}}xi32>, tensor<2x1xi32>) outs({{.*}} : tensor<4x1xi32>)
// CHECK:      arith.select
func.func @uneven(%x: tensor<3xi32>, %w: tensor<3xi32>, %start: tensor<7xi32>) -> tensor<7xi32> {
  %zeros = arith.constant dense<0> : tensor<9xi32>
  %spread = tensor.insert_slice %x into %zeros[2] [3] [2] : tensor<3xi32> into tensor<9xi32>
  %y = linalg.conv_1d ins(%spread, %w : tensor<9xi32>, tensor<3xi32>) outs(%start : tensor<7xi32>) -> tensor<7xi32>
  func.return %y : tensor<7xi32>
}

// Groups of several phases are concatenated.
// CHECK-LABEL: @concatenated(
// CHECK:      tensor.concat dim(1) {{.*}} : (tensor<4x3xi32>, tensor<4x1xi32>) -> tensor<4x4xi32>
func.func @concatenated(%x: tensor<3xi32>, %w: tensor<7xi32>, %start: tensor<15xi32>) -> tensor<15xi32> {
  %zeros = arith.constant dense<0> : tensor<21xi32>
  %spread = tensor.insert_slice %x into %zeros[6] [3] [4] : tensor<3xi32> into tensor<21xi32>
  %y = linalg.conv_1d ins(%spread, %w : tensor<21xi32>, tensor<7xi32>) outs(%start : tensor<15xi32>) -> tensor<15xi32>
  func.return %y : tensor<15xi32>
}
