// RUN: memplan-opt %s -p bufferize | filecheck %s
// RUN: memplan-opt %s -p simplify,fuse,bufferize | filecheck %s

// A tensor with an explicit memory space keeps it, and `simplify` and `fuse` do not remove it.
// CHECK:      func.func @main
// CHECK-NEXT:   %filled = memref.alloc() : memref<16xf32, 1 : i64>
// CHECK-NEXT:   linalg.fill ins(%x : f32) outs(%filled : memref<16xf32, 1 : i64>)
// CHECK-NEXT:   %y = memref.load %filled[%i] : memref<16xf32, 1 : i64>
func.func @main(%x: f32, %i: index) -> f32 {
  %t = bufferization.alloc_tensor() {memory_space = 1 : i64} : tensor<16xf32>
  %filled = linalg.fill ins(%x : f32) outs(%t : tensor<16xf32>) -> tensor<16xf32>
  %y = tensor.extract %filled[%i] : tensor<16xf32>
  return %y : f32
}
