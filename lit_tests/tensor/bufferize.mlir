// RUN: memplan-opt %s -p bufferize | filecheck %s
// RUN: memplan-opt %s -p bufferize | memplan-opt -p bufferize | filecheck %s

// A constant becomes a global. Each use of the shared fill gets its own buffer, without a copy.
// CHECK: "memref.global"() <{sym_name = "constant_0", sym_visibility = "private", type = memref<2x2xf32>,{{.*}} constant,
// CHECK-LABEL: @layers(%x: memref<?x2xf32> {memory.max_shape = array<i64: 8, 2>}) -> memref<?x2xf32>
// CHECK:      %w = memref.get_global @constant_0
// CHECK-NEXT: %hidden = memref.alloc(%n)
// CHECK-NEXT: linalg.fill ins(%zero : f32) outs(%hidden
// CHECK-NEXT: linalg.matmul ins(%x, %w {{.*}} outs(%hidden
// CHECK-NEXT: %y = memref.alloc(%n)
// CHECK-NEXT: linalg.fill ins(%zero : f32) outs(%y
// CHECK-NEXT: linalg.matmul ins(%hidden, %w {{.*}} outs(%y
// CHECK-NEXT: return %y
!Rows = tensor<?x2xf32>
func.func @layers(%x: !Rows {memory.max_shape = array<i64: 8, 2>}) -> !Rows {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %n = tensor.dim %x, %c0 : !Rows
  %w = arith.constant dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>
  %e = tensor.empty(%n) : !Rows
  %z = linalg.fill ins(%zero : f32) outs(%e : !Rows) -> !Rows
  %hidden = linalg.matmul ins(%x, %w : !Rows, tensor<2x2xf32>) outs(%z : !Rows) -> !Rows
  %y = linalg.matmul ins(%hidden, %w : !Rows, tensor<2x2xf32>) outs(%z : !Rows) -> !Rows
  return %y : !Rows
}

// Only the border is filled.
// CHECK-LABEL: @pad
// CHECK-NEXT: %padded = memref.alloc() : memref<7xf32>
// CHECK-NEXT: memref.subview %padded[0] [1] [1]
// CHECK-NEXT: linalg.fill
// CHECK-NEXT: memref.subview %padded[5] [2] [1]
// CHECK-NEXT: linalg.fill
// CHECK-NEXT: %[[INSIDE:.*]] = memref.subview %padded[1] [4] [1]
// CHECK-NEXT: "memref.copy"(%x, %[[INSIDE]])
func.func @pad(%x: tensor<4xf32>, %value: f32) -> tensor<7xf32> {
  %padded = tensor.pad %x low[1] high[2] {
  ^bb0(%i: index):
    tensor.yield %value : f32
  } : tensor<4xf32> to tensor<7xf32>
  return %padded : tensor<7xf32>
}

// An iteration argument whose buffer is loop-invariant is dropped.
// CHECK-LABEL: @tiles
// CHECK:      %all = memref.alloc() : memref<8xf32>
// CHECK-NEXT: scf.for %i = %from to %to step %step {
// CHECK-NEXT:   %tile = memref.subview %all[%i] [2] [1]
// CHECK-NEXT:   linalg.fill ins(%value : f32) outs(%tile
// CHECK-NEXT: }
// CHECK-NEXT: return %all
func.func @tiles(%from: index, %to: index, %step: index, %value: f32) -> tensor<8xf32> {
  %e = tensor.empty() : tensor<8xf32>
  %r = scf.for %i = %from to %to step %step iter_args(%all = %e) -> tensor<8xf32> {
    %tile = tensor.extract_slice %all[%i] [2] [1] : tensor<8xf32> to tensor<2xf32>
    %full = linalg.fill ins(%value : f32) outs(%tile : tensor<2xf32>) -> tensor<2xf32>
    %next = tensor.insert_slice %full into %all[%i] [2] [1] : tensor<2xf32> into tensor<8xf32>
    scf.yield %next : tensor<8xf32>
  }
  return %r : tensor<8xf32>
}

// CHECK: func.func private @external(memref<4xf32>) -> memref<?xf32>
func.func private @external(tensor<4xf32>) -> tensor<?xf32>
