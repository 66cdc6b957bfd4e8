// RUN: memplan-opt %s -p lower-tm-tensor,lower-tm-tensor | memplan-opt | filecheck %s

func.func @cumsum(%terms: tensor<2x?xi64>, %zero: tensor<2xi64>) -> tensor<2x?xi64> {
  %totals, %last = tm_tensor.scan dimension(1) inclusive(true) ins(%terms : tensor<2x?xi64>)
      outs(%terms, %zero : tensor<2x?xi64>, tensor<2xi64>) {
  ^bb0(%before: i64, %term: i64):
    %sum = arith.addi %before, %term : i64
    tm_tensor.yield %sum : i64
  } -> tensor<2x?xi64>, tensor<2xi64>
  return %totals : tensor<2x?xi64>
}

// A scan becomes a loop over the slices along its axis.
// CHECK-LABEL: @cumsum
// CHECK:       %[[LENGTH:.*]] = tensor.dim %terms
// CHECK:       scf.for %[[INDEX:.*]] = %{{.*}} to %[[LENGTH]]
// CHECK:         tensor.extract_slice %terms[0, %[[INDEX]]] [2, 1] [1, 1]
// CHECK:         linalg.generic
// CHECK:           arith.addi
// CHECK:         tensor.insert_slice %{{.*}}[0, %[[INDEX]]] [2, 1] [1, 1]
// CHECK-NOT:   tm_tensor

// A scatter becomes a sequential loop that combines each update with the old element.
// CHECK-LABEL: @scatter(
// CHECK:       scf.for %[[ROW:.*]] = %{{.*}} to {{.*}} iter_args(%[[OUTPUT:.*]] = %x)
// CHECK-NEXT:    tensor.extract %indices[%[[ROW]],
// CHECK-NEXT:    %[[INDEX:.*]] = arith.index_cast
// CHECK:         %sum = arith.addf
// CHECK-NEXT:    tensor.insert %sum into %[[OUTPUT]][%[[INDEX]]]
func.func @scatter(%updates: tensor<3xf32>, %indices: tensor<3x1xi32>, %x: tensor<8xf32>) -> tensor<8xf32> {
  %y = tm_tensor.scatter {dimension_map = array<i64: 0>} unique_indices(false) ins(%updates, %indices : tensor<3xf32>, tensor<3x1xi32>) outs(%x : tensor<8xf32>) {
  ^bb0(%update: f32, %old: f32):
    %sum = arith.addf %update, %old : f32
    tm_tensor.yield %sum : f32
  } -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// A sort becomes a loop over merge rounds, with the comparator inlined.
// CHECK-LABEL: @sort(
// CHECK:       math.ctlz
// CHECK:       scf.for
// CHECK:         scf.for
// CHECK:           arith.cmpf ole
// CHECK:           tensor.insert
func.func @sort(%x: tensor<8xf32>) -> tensor<8xf32> {
  %y = tm_tensor.sort dimension(0) outs(%x : tensor<8xf32>) {
  ^bb0(%left: f32, %right: f32):
    %is_ordered = arith.cmpf ole, %left, %right : f32
    tm_tensor.yield %is_ordered : i1
  } -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// A softmax subtracts the row maximum, and clamps the row sum so that a masked row gives zeros.
// CHECK-LABEL: @softmax(
// CHECK:       arith.maximumf
// CHECK:       arith.subf
// CHECK-NEXT:  math.exp
// CHECK:       arith.addf
// CHECK:       arith.maximumf
// CHECK-NEXT:  arith.divf
func.func @softmax(%x: tensor<2x8xf32>) -> tensor<2x8xf32> {
  %y = linalg.softmax dimension(1) ins(%x : tensor<2x8xf32>) outs(%x : tensor<2x8xf32>) -> tensor<2x8xf32>
  return %y : tensor<2x8xf32>
}

// Attention becomes two contractions around a scaled, masked softmax.
// CHECK-LABEL: @attention(
// CHECK:       %[[SCALE:.*]] = math.rsqrt
// CHECK:       %[[SCORES:.*]] = linalg.generic {{.*}} ins(%query, %key
// CHECK:       linalg.generic {{.*}} ins(%[[SCORES]], %mask
// CHECK:         arith.mulf %{{.*}}, %[[SCALE]]
// CHECK:         arith.select
// CHECK:         math.exp
// CHECK:       linalg.generic {{.*}} ins(%{{.*}}, %value
func.func @attention(%query: tensor<1x2x4xf32>, %key: tensor<1x8x4xf32>, %value: tensor<1x8x4xf32>, %mask: tensor<1x2x8xi1>) -> tensor<1x2x4xf32> {
  %y = tm_tensor.attention ins(%query, %key, %value, %mask : tensor<1x2x4xf32>, tensor<1x8x4xf32>, tensor<1x8x4xf32>, tensor<1x2x8xi1>) outs(%query : tensor<1x2x4xf32>) -> tensor<1x2x4xf32>
  return %y : tensor<1x2x4xf32>
}

// Other ops are unchanged.
// CHECK-LABEL: @other_op(
// CHECK-NEXT:  linalg.exp ins(%x
// CHECK-NEXT:  return
func.func @other_op(%x: tensor<8xf32>) -> tensor<8xf32> {
  %y = linalg.exp ins(%x : tensor<8xf32>) outs(%x : tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}
