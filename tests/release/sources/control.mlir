// A carried buffer, branches, a parallel loop and a branch between blocks.
!B = memref<8xf32>
func.func @main(%x: !B, %n: index, %out: !B) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c8 = arith.constant 8 : index
  %first = memref.alloc() : !B
  memref.copy %x, %first : !B to !B
  %sum = scf.for %i = %c0 to %n step %c1 iter_args(%last = %first) -> (!B) {
    %next = memref.alloc() : !B
    linalg.add ins(%last, %x : !B, !B) outs(%next : !B)
    scf.yield %next : !B
  }
  %many = arith.cmpi sgt, %n, %c1 : index
  %chosen = scf.if %many -> (!B) {
    %square = memref.alloc() : !B
    linalg.mul ins(%sum, %sum : !B, !B) outs(%square : !B)
    scf.yield %square : !B
  } else {
    scf.yield %sum : !B
  }
  scf.parallel (%i) = (%c0) to (%c8) step (%c1) {
    %cell = memref.alloc() : memref<f32>
    %a = memref.load %chosen[%i] : !B
    memref.store %a, %cell[] : memref<f32>
    %b = memref.load %cell[] : memref<f32>
    memref.store %b, %out[%i] : !B
    scf.reduce
  }
  cf.cond_br %many, ^more, ^end
^more:
  %copy = memref.alloc() : !B
  memref.copy %out, %copy : !B to !B
  linalg.sub ins(%copy, %x : !B, !B) outs(%out : !B)
  cf.br ^end
^end:
  return
}
