func.func @main(%x: memref<16xf32>, %out: memref<16xf32>) {
  %a = memref.alloc() : memref<16xf32>
  %b = memref.alloc() : memref<16xf32>
  %c = memref.alloc() : memref<16xf32>
  linalg.add ins(%x, %x : memref<16xf32>, memref<16xf32>) outs(%a : memref<16xf32>)
  linalg.mul ins(%a, %a : memref<16xf32>, memref<16xf32>) outs(%b : memref<16xf32>)
  linalg.add ins(%b, %x : memref<16xf32>, memref<16xf32>) outs(%c : memref<16xf32>)
  linalg.add ins(%c, %c : memref<16xf32>, memref<16xf32>) outs(%out : memref<16xf32>)
  func.return
}
