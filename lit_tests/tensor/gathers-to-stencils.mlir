// RUN: memplan-opt %s -p gathers-to-stencils | filecheck %s
// RUN: memplan-opt %s -p gathers-to-stencils,gathers-to-stencils | filecheck %s

// A nearest-neighbor resize becomes one affine read.
// CHECK-LABEL: @main(
// CHECK:     d0 floordiv 2
// CHECK-NOT: tensor.extract %
func.func @main(%x: tensor<4xf32>) -> tensor<8xf32> {
  %powers = linalg.exp ins(%x : tensor<4xf32>) outs(%x : tensor<4xf32>) -> tensor<4xf32>
  %empty = tensor.empty() : tensor<8xf32>
  %one = arith.constant 1 : index
  %y = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]} outs(%empty : tensor<8xf32>) {
  ^bb0(%old: f32):
    %i = linalg.index 0 : index
    %half = arith.shrui %i, %one : index
    %near = tensor.extract %powers[%half] : tensor<4xf32>
    linalg.yield %near : f32
  } -> tensor<8xf32>
  func.return %y : tensor<8xf32>
}

// The last index is out of range, so the gather and its run-time check are kept.
// CHECK-LABEL: @too_long(
// CHECK: tensor.extract %powers
func.func @too_long(%x: tensor<4xf32>) -> tensor<9xf32> {
  %powers = linalg.exp ins(%x : tensor<4xf32>) outs(%x : tensor<4xf32>) -> tensor<4xf32>
  %empty = tensor.empty() : tensor<9xf32>
  %one = arith.constant 1 : index
  %y = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]} outs(%empty : tensor<9xf32>) {
  ^bb0(%old: f32):
    %i = linalg.index 0 : index
    %half = arith.shrui %i, %one : index
    %near = tensor.extract %powers[%half] : tensor<4xf32>
    linalg.yield %near : f32
  } -> tensor<9xf32>
  func.return %y : tensor<9xf32>
}

// A reflection reads at three offsets, so it becomes a selection among slices of the padded source.
// CHECK-LABEL: @reflection(
// CHECK:     %[[PADDED:.*]] = tensor.pad %powers low[3, 0] high[3, 0]
// CHECK-COUNT-3: tensor.extract_slice %[[PADDED]]
// CHECK-NOT: tensor.extract %
// CHECK-COUNT-2: arith.select
// CHECK-NOT: tensor.extract %
func.func @reflection(%x: tensor<64x64xf32>) -> tensor<66x64xf32> {
  %powers = linalg.exp ins(%x : tensor<64x64xf32>) outs(%x : tensor<64x64xf32>) -> tensor<64x64xf32>
  %rows = arith.constant 63 : index
  %one = arith.constant 1 : index
  %empty = tensor.empty() : tensor<66x64xf32>
  %y = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]} outs(%empty : tensor<66x64xf32>) {
  ^bb0(%old: f32):
    %i = linalg.index 0 : index
    %j = linalg.index 1 : index
    %shifted = arith.subi %i, %one : index
    %mirrored_low = arith.subi %one, %i : index
    %low = arith.maxsi %shifted, %mirrored_low : index
    %twice = arith.addi %rows, %rows : index
    %mirrored_high = arith.subi %twice, %low : index
    %row = arith.minsi %low, %mirrored_high : index
    %element = tensor.extract %powers[%row, %j] : tensor<64x64xf32>
    linalg.yield %element : f32
  } -> tensor<66x64xf32>
  func.return %y : tensor<66x64xf32>
}

// Indices that are unknown at compile time keep the gather.
// CHECK-LABEL: @data_dependent(
// CHECK: tensor.extract %powers[%index]
func.func @data_dependent(%x: tensor<4xf32>, %indices: tensor<8xindex>) -> tensor<8xf32> {
  %powers = linalg.exp ins(%x : tensor<4xf32>) outs(%x : tensor<4xf32>) -> tensor<4xf32>
  %empty = tensor.empty() : tensor<8xf32>
  %y = linalg.map ins(%indices : tensor<8xindex>) outs(%empty : tensor<8xf32>) (%index: index, %old: f32) {
    %element = tensor.extract %powers[%index] : tensor<4xf32>
    linalg.yield %element : f32
  }
  func.return %y : tensor<8xf32>
}
