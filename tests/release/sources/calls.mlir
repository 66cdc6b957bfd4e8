// Frames of fixed and of computed size, a checked bound, a capture and a recursion.
!D = memref<?xf32>
func.func private @keep(memref<1xf32> {memory.captures})
func.func private @double(%x: !D) {
  %c0 = arith.constant 0 : index
  %size = memref.dim %x, %c0 : !D
  %t = memref.alloc(%size) : !D
  memref.copy %x, %t : !D to !D
  linalg.add ins(%t, %t : !D, !D) outs(%x : !D)
  return
}
func.func private @square(%x: !D {memory.max_shape = array<i64: 16>}) {
  %c0 = arith.constant 0 : index
  %size = memref.dim %x, %c0 : !D
  %t = memref.alloc(%size) : !D
  memref.copy %x, %t : !D to !D
  linalg.mul ins(%t, %t : !D, !D) outs(%x : !D)
  return
}
func.func private @count(%n: index) -> f32 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %one = arith.constant 1.0 : f32
  %t = memref.alloc() : memref<f32>
  memref.store %one, %t[] : memref<f32>
  %more = arith.cmpi sgt, %n, %c0 : index
  scf.if %more {
    %less = arith.subi %n, %c1 : index
    %rest = func.call @count(%less) : (index) -> f32
    %sum = arith.addf %rest, %one : f32
    memref.store %sum, %t[] : memref<f32>
  }
  %total = memref.load %t[] : memref<f32>
  return %total : f32
}
func.func @main(%x: !D, %n: index {memory.range = array<i64: 0, 9>}, %out: !D) {
  %count = func.call @count(%n) : (index) -> f32
  %kept = memref.alloc() : memref<1xf32>
  linalg.fill ins(%count : f32) outs(%kept : memref<1xf32>)
  func.call @keep(%kept) : (memref<1xf32>) -> ()
  linalg.fill ins(%count : f32) outs(%out : !D)
  linalg.add ins(%x, %out : !D, !D) outs(%out : !D)
  func.call @double(%out) : (!D) -> ()
  func.call @square(%out) : (!D) -> ()
  return
}
