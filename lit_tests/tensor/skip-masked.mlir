// RUN: memplan-opt %s -p skip-masked | filecheck %s
// RUN: memplan-opt %s -p skip-masked,skip-masked | filecheck %s

// With a mask of -inf, the ops stop at the last unmasked position.
// CHECK-LABEL: @main(
// CHECK:      tensor.extract {{.*}} : tensor<index>
// CHECK:      math.exp
// CHECK-NEXT: linalg.yield
// CHECK-NEXT: -> tensor<?xf32>
// CHECK-NEXT: tensor.extract_slice %values[0] [%{{.*}}] [1] : tensor<64xf32> to tensor<?xf32>
func.func @main(%scores: tensor<64xf32>, %seen: tensor<64xi1>, %cache: memref<64xf32>, %start: tensor<f32>) -> tensor<f32> {
  %values = bufferization.to_tensor %cache restrict : memref<64xf32> to tensor<64xf32>
  %low = arith.constant 0xFF800000 : f32
  %masked = linalg.map ins(%seen, %scores : tensor<64xi1>, tensor<64xf32>) outs(%scores : tensor<64xf32>) (%is_seen: i1, %score: f32, %old: f32) {
    %kept = arith.select %is_seen, %score, %low : f32
    linalg.yield %kept : f32
  }
  %weights = linalg.exp ins(%masked : tensor<64xf32>) outs(%scores : tensor<64xf32>) -> tensor<64xf32>
  %y = linalg.dot ins(%weights, %values : tensor<64xf32>, tensor<64xf32>) outs(%start : tensor<f32>) -> tensor<f32>
  func.return %y : tensor<f32>
}

// A mask value of -100 can give a nonzero softmax weight, so no position is skipped.
// CHECK-LABEL: @mild(
// CHECK-NOT:  tensor<?
func.func @mild(%scores: tensor<64xf32>, %seen: tensor<64xi1>, %cache: memref<64xf32>, %start: tensor<f32>) -> tensor<f32> {
  %values = bufferization.to_tensor %cache restrict : memref<64xf32> to tensor<64xf32>
  %low = arith.constant -100.0 : f32
  %masked = linalg.map ins(%seen, %scores : tensor<64xi1>, tensor<64xf32>) outs(%scores : tensor<64xf32>) (%is_seen: i1, %score: f32, %old: f32) {
    %kept = arith.select %is_seen, %score, %low : f32
    linalg.yield %kept : f32
  }
  %weights = linalg.exp ins(%masked : tensor<64xf32>) outs(%scores : tensor<64xf32>) -> tensor<64xf32>
  %y = linalg.dot ins(%weights, %values : tensor<64xf32>, tensor<64xf32>) outs(%start : tensor<f32>) -> tensor<f32>
  func.return %y : tensor<f32>
}

// A finite mask gives zero weights only for bounded scores, so each call checks the largest score.
// CHECK-LABEL: @finite(
// CHECK:      math.absf
// CHECK-NEXT: arith.maxnumf
// CHECK:      arith.cmpf ole
// CHECK:      arith.select {{.*}} : index
// CHECK:      math.exp
// CHECK-NEXT: linalg.yield
// CHECK-NEXT: -> tensor<?xf32>
func.func @finite(%scores: tensor<64xf32>, %seen: tensor<64xi1>, %cache: memref<64xf32>, %start: tensor<f32>) -> tensor<f32> {
  %values = bufferization.to_tensor %cache restrict : memref<64xf32> to tensor<64xf32>
  %low = arith.constant -1.0e9 : f32
  %masked = linalg.map ins(%seen, %scores : tensor<64xi1>, tensor<64xf32>) outs(%scores : tensor<64xf32>) (%is_seen: i1, %score: f32, %old: f32) {
    %kept = arith.select %is_seen, %score, %low : f32
    linalg.yield %kept : f32
  }
  %weights = linalg.exp ins(%masked : tensor<64xf32>) outs(%scores : tensor<64xf32>) -> tensor<64xf32>
  %y = linalg.dot ins(%weights, %values : tensor<64xf32>, tensor<64xf32>) outs(%start : tensor<f32>) -> tensor<f32>
  func.return %y : tensor<f32>
}
