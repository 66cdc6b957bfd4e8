// RUN: memplan-opt %s -p 'tile-to-scratchpad{space=L1 capacity=4096}' | filecheck %s
// RUN: memplan-opt %s -p 'tile-to-scratchpad{space=L1 capacity=4096},tile-to-scratchpad' | filecheck %s
// RUN: memplan-opt %s -p 'memplan-pipeline{spaces="L1 base=0x8000 capacity=4096" tile-to-scratchpad=L1}' | filecheck %s --check-prefix PLAN
// RUN: not memplan-opt %s -p 'tile-to-scratchpad{space=L1 capacity=8}' 2>&1 | filecheck %s --check-prefix SMALL

// The first op's result stays in the scratchpad, and transfers overlap with computation.
// CHECK:      memory.spaces = ["L1 capacity=4096"]
// CHECK-NOT:  %t = memref.alloc() : memref<4096xf32>
// CHECK:      "memref.dma_start"(%x
// CHECK:      scf.for
// CHECK:      "memref.dma_start"(%x
// CHECK:      "memref.dma_start"({{.*}}, %y,
// CHECK-NOT:  memref.dma_wait
// CHECK:      linalg.generic {{.*}} ins({{.*}}"L1">) outs({{.*}}"L1">)
// CHECK:      math.exp
// CHECK-NOT:  memref.dma
// CHECK:      math.sqrt
// CHECK:      memref.dma_wait
// PLAN:       memory.base = 32768
// SMALL:      error: space 'L1' does not fit: the smallest tile of linalg.exp needs 16 bytes
func.func @main(%x: memref<4096xf32>) -> memref<4096xf32> {
  %t = memref.alloc() : memref<4096xf32>
  %y = memref.alloc() : memref<4096xf32>
  linalg.exp ins(%x : memref<4096xf32>) outs(%t : memref<4096xf32>)
  linalg.sqrt ins(%t : memref<4096xf32>) outs(%y : memref<4096xf32>)
  return %y : memref<4096xf32>
}
