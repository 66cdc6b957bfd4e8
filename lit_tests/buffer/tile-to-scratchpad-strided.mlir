// RUN: memplan-opt %s -p 'tile-to-scratchpad{space=L1 capacity=4096}' | filecheck %s

// The tile of a strided output is dense, and its store skips the gaps.
// CHECK:      %odd = memref.subview %out[1] [8] [2]
// CHECK:      linalg.fill {{.*}} outs(%[[TILE:.*]] : memref<8xi32, "L1">)
// CHECK:      "memref.dma_start"(%[[TILE]], {{.*}}, %odd,
func.func @main(%value: i32, %out: memref<16xi32>) {
  %odd = memref.subview %out[1] [8] [2] : memref<16xi32> to memref<8xi32, strided<[2], offset: 1>>
  linalg.fill ins(%value : i32) outs(%odd : memref<8xi32, strided<[2], offset: 1>>)
  return
}

// A copy whose operands may overlap is not tiled.
// CHECK:      func.func @copy
// CHECK-NEXT: memref.copy
func.func @copy(%a: memref<8xi32>, %b: memref<8xi32>) {
  memref.copy %a, %b : memref<8xi32> to memref<8xi32>
  return
}
