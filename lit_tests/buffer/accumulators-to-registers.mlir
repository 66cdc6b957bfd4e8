// RUN: memplan-opt %s -p 'memplan-pipeline{accumulators-to-registers=true}' | filecheck %s
// RUN: memplan-opt %s -p simplify,fuse,bufferize,accumulators-to-registers | filecheck %s
// RUN: memplan-opt %s -p 'bufferize,accumulators-to-registers{mark-only=true}' \
// RUN:   | filecheck %s --check-prefixes MARKED,STORED
// RUN: memplan-opt %s -p memplan-pipeline | filecheck %s --check-prefix STORED

// MARKED:     module attributes {memory.in_registers}
// CHECK:      memref.alloca() {memory.in_registers} : memref<64x8xi32>
// STORED-NOT: memref.alloca
func.func @main(%x: tensor<64x16xi8>, %w: tensor<16x8xi8>) -> tensor<64x8xi8> {
  %zero = arith.constant 0 : i32
  %wide = tensor.empty() : tensor<64x8xi32>
  %zeros = linalg.fill ins(%zero : i32) outs(%wide : tensor<64x8xi32>) -> tensor<64x8xi32>
  %sums = linalg.matmul ins(%x, %w : tensor<64x16xi8>, tensor<16x8xi8>) outs(%zeros : tensor<64x8xi32>) -> tensor<64x8xi32>
  %narrow = tensor.empty() : tensor<64x8xi8>
  %y = linalg.map ins(%sums : tensor<64x8xi32>) outs(%narrow : tensor<64x8xi8>) (%sum: i32, %old: i8) {
    %low = arith.trunci %sum : i32 to i8
    linalg.yield %low : i8
  }
  func.return %y : tensor<64x8xi8>
}
