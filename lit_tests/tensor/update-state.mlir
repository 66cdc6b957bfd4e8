// RUN: memplan-opt %s -p update-state | filecheck %s
// RUN: memplan-opt %s -p update-state,bufferize | filecheck %s --check-prefix BUFFERS

memref.global @total : memref<4xf32> = dense<0.0>

// The next value is computed in the state's buffer, with no allocation and no copy.
// CHECK-LABEL: @main(
// CHECK:       linalg.generic {{.*}} ins(%x : tensor<4xf32>) outs(%old
// BUFFERS-LABEL: @main(
// BUFFERS-NOT: memref.alloc
// BUFFERS:     linalg.generic {{.*}} outs(%state : memref<4xf32>)
// BUFFERS-NOT: memref.copy
// BUFFERS:     return
func.func @main(%x: tensor<4xf32>) {
  %state = memref.get_global @total : memref<4xf32>
  %old = bufferization.to_tensor %state restrict writable : memref<4xf32> to tensor<4xf32>
  %e = tensor.empty() : tensor<4xf32>
  %new = linalg.add ins(%old, %x : tensor<4xf32>, tensor<4xf32>) outs(%e : tensor<4xf32>) -> tensor<4xf32>
  bufferization.materialize_in_destination %new in writable %state : (tensor<4xf32>, memref<4xf32>) -> ()
  func.return
}

// The update moves below the last read of the old value.
// CHECK-LABEL: @old_value_read_first(
// CHECK:      linalg.exp ins(%old
// CHECK-NEXT: linalg.generic {{.*}} ins(%x : tensor<4xf32>) outs(%old
func.func @old_value_read_first(%x: tensor<4xf32>) -> tensor<4xf32> {
  %state = memref.get_global @total : memref<4xf32>
  %old = bufferization.to_tensor %state restrict writable : memref<4xf32> to tensor<4xf32>
  %empty = tensor.empty() : tensor<4xf32>
  %new = linalg.add ins(%old, %x : tensor<4xf32>, tensor<4xf32>) outs(%empty : tensor<4xf32>) -> tensor<4xf32>
  %y = linalg.exp ins(%old : tensor<4xf32>) outs(%empty : tensor<4xf32>) -> tensor<4xf32>
  bufferization.materialize_in_destination %new in writable %state : (tensor<4xf32>, memref<4xf32>) -> ()
  func.return %y : tensor<4xf32>
}

// An assertion moves above the write, so a failed call leaves the state unchanged.
// CHECK-LABEL: @assertion(
// CHECK:      cf.assert %is_valid
// CHECK-NEXT: tensor.insert %x into %old
// CHECK-NOT:  cf.assert
func.func @assertion(%x: f32, %i: index, %is_valid: i1) {
  %state = memref.get_global @total : memref<4xf32>
  %old = bufferization.to_tensor %state restrict writable : memref<4xf32> to tensor<4xf32>
  %new = tensor.insert %x into %old[%i] : tensor<4xf32>
  cf.assert %is_valid, "invalid input"
  bufferization.materialize_in_destination %new in writable %state : (tensor<4xf32>, memref<4xf32>) -> ()
  func.return
}

// The implicit checks of an element access and a division become assertions above the write.
// CHECK-LABEL: @implicit_checks(
// CHECK:      arith.cmpi ult, %j
// CHECK:      cf.assert {{.*}}out of range for dimension 0, whose size is 8
// CHECK:      %[[NONZERO:.*]] = arith.cmpi ne, %divisor
// CHECK-NEXT: cf.assert %[[NONZERO]], "integer division by zero"
// CHECK-NEXT: tensor.insert %x into %old
// CHECK-NEXT: tensor.extract %table[%j]
// CHECK-NEXT: arith.divsi
func.func @implicit_checks(%x: f32, %i: index, %j: index, %table: tensor<8xi32>, %divisor: i32) -> i32 {
  %state = memref.get_global @total : memref<4xf32>
  %old = bufferization.to_tensor %state restrict writable : memref<4xf32> to tensor<4xf32>
  %new = tensor.insert %x into %old[%i] : tensor<4xf32>
  %element = tensor.extract %table[%j] : tensor<8xi32>
  %quotient = arith.divsi %element, %divisor : i32
  bufferization.materialize_in_destination %new in writable %state : (tensor<4xf32>, memref<4xf32>) -> ()
  func.return %quotient : i32
}

// The bounds checks of a gather become one reduction over its indices.
// CHECK-LABEL: @gather(
// CHECK:      %[[ALL:.*]] = linalg.generic {{.*}} ins(%indices {{.*}} outs({{.*}} : tensor<i1>)
// CHECK:      %[[IN_RANGE:.*]] = tensor.extract %[[ALL]][]
// CHECK-NEXT: cf.assert %[[IN_RANGE]], {{.*}}whose size is 8
// CHECK-NEXT: tensor.insert %x into %old
// CHECK:      linalg.generic {{.*}} {memory.checked_first}
func.func @gather(%x: f32, %i: index, %indices: tensor<2xindex>, %table: tensor<8xf32>) -> tensor<2xf32> {
  %state = memref.get_global @total : memref<4xf32>
  %old = bufferization.to_tensor %state restrict writable : memref<4xf32> to tensor<4xf32>
  %new = tensor.insert %x into %old[%i] : tensor<4xf32>
  %empty = tensor.empty() : tensor<2xf32>
  %y = linalg.map ins(%indices : tensor<2xindex>) outs(%empty : tensor<2xf32>) (%index: index, %unused: f32) {
    %element = tensor.extract %table[%index] : tensor<8xf32>
    linalg.yield %element : f32
  }
  bufferization.materialize_in_destination %new in writable %state : (tensor<4xf32>, memref<4xf32>) -> ()
  func.return %y : tensor<2xf32>
}

// An assertion that depends on the written value stays below the write.
// CHECK-LABEL: @dependent_check(
// CHECK-NOT:  cf.assert
// CHECK:      tensor.insert %x into %old
// CHECK:      cf.assert %is_valid
func.func @dependent_check(%x: f32, %i: index) {
  %first = arith.constant 0 : index
  %state = memref.get_global @total : memref<4xf32>
  %old = bufferization.to_tensor %state restrict writable : memref<4xf32> to tensor<4xf32>
  %new = tensor.insert %x into %old[%i] : tensor<4xf32>
  %element = tensor.extract %new[%first] : tensor<4xf32>
  %is_valid = arith.cmpf ole, %element, %x : f32
  cf.assert %is_valid, "invalid state"
  bufferization.materialize_in_destination %new in writable %state : (tensor<4xf32>, memref<4xf32>) -> ()
  func.return
}

// One op reads both the old and the new value, so the update keeps its separate destination.
// CHECK-LABEL: @old_value_live(
// CHECK:      %new = linalg.add ins(%old, %x {{.*}} outs(%empty
// CHECK-NEXT: linalg.mul ins(%old, %new
func.func @old_value_live(%x: tensor<4xf32>) -> tensor<4xf32> {
  %state = memref.get_global @total : memref<4xf32>
  %old = bufferization.to_tensor %state restrict writable : memref<4xf32> to tensor<4xf32>
  %empty = tensor.empty() : tensor<4xf32>
  %new = linalg.add ins(%old, %x : tensor<4xf32>, tensor<4xf32>) outs(%empty : tensor<4xf32>) -> tensor<4xf32>
  %y = linalg.mul ins(%old, %new : tensor<4xf32>, tensor<4xf32>) outs(%empty : tensor<4xf32>) -> tensor<4xf32>
  bufferization.materialize_in_destination %new in writable %state : (tensor<4xf32>, memref<4xf32>) -> ()
  func.return %y : tensor<4xf32>
}
