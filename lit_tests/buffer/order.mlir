// RUN: memplan-opt %s -p order | filecheck %s
// RUN: memplan-opt %s -p order,order | filecheck %s

// CHECK-LABEL: @branches
// CHECK:      linalg.exp
// CHECK:      ins(%a, %v
// CHECK:      math.tanh
// CHECK:      ins(%b, %v
func.func @branches(%x: memref<9x9xf32>, %v: memref<9xf32>) -> (memref<9xf32>, memref<9xf32>) {
  %a = memref.alloc() : memref<9x9xf32>
  %b = memref.alloc() : memref<9x9xf32>
  %y = memref.alloc() : memref<9xf32>
  %z = memref.alloc() : memref<9xf32>
  linalg.exp ins(%x : memref<9x9xf32>) outs(%a : memref<9x9xf32>)
  linalg.tanh ins(%x : memref<9x9xf32>) outs(%b : memref<9x9xf32>)
  linalg.matvec ins(%a, %v : memref<9x9xf32>, memref<9xf32>) outs(%y : memref<9xf32>)
  linalg.matvec ins(%b, %v : memref<9x9xf32>, memref<9xf32>) outs(%z : memref<9xf32>)
  return %y, %z : memref<9xf32>, memref<9xf32>
}

// The result arguments may alias the input, so all reads of the input precede their writes.
// CHECK-LABEL: @aliases
// CHECK:      linalg.exp
// CHECK-NEXT: outs(%b
func.func @aliases(%x: memref<9x9xf32>, %v: memref<9xf32>, %y: memref<9xf32>, %z: memref<9xf32>) {
  %a = memref.alloc() : memref<9x9xf32>
  %b = memref.alloc() : memref<9x9xf32>
  linalg.exp ins(%x : memref<9x9xf32>) outs(%a : memref<9x9xf32>)
  linalg.tanh ins(%x : memref<9x9xf32>) outs(%b : memref<9x9xf32>)
  linalg.matvec ins(%a, %v : memref<9x9xf32>, memref<9xf32>) outs(%y : memref<9xf32>)
  linalg.matvec ins(%b, %v : memref<9x9xf32>, memref<9xf32>) outs(%z : memref<9xf32>)
  return
}
