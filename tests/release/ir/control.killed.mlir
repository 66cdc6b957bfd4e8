builtin.module {
  func.func @main(%x: memref<8xf32>, %n: index, %out: memref<8xf32>) {
    %arena = memory.alloc_storage(672) {memory.arena}
    %0 = arith.constant 0 : index
    %1 = arith.constant -1 : index
    %2 = arith.constant 1 : index
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c8 = arith.constant 8 : index
    %first = memory.alloc_tensor %arena[512] : memref<8xf32>
    memref.copy %x, %first : memref<8xf32> to memref<8xf32>
    %next = memory.alloc_tensor %arena[576] : memref<8xf32>
    %sum, %slot = scf.for %i = %c0 to %n step %c1 iter_args(%last = %first, %slot_1 = %0) -> (memref<8xf32>, index) {
      %3 = arith.cmpi ne, %slot_1, %0 : index
      %4 = arith.select %3, %0, %2 : index
      %next_1 = arith.select %3, %first, %next : memref<8xf32>
      linalg.add ins(%last, %x : memref<8xf32>, memref<8xf32>) outs(%next_1 : memref<8xf32>)
      memory.kill_object %last : memref<8xf32>
      scf.yield %next_1, %4 : memref<8xf32>, index
    }
    memory.kill_object %first : memref<8xf32>
    memory.kill_object %next : memref<8xf32>
    %many = arith.cmpi sgt, %n, %c1 : index
    %chosen = scf.if %many -> (memref<8xf32>) {
      %square = memory.alloc_tensor %arena[640] : memref<8xf32>
      linalg.mul ins(%sum, %sum : memref<8xf32>, memref<8xf32>) outs(%square : memref<8xf32>)
      scf.yield %square : memref<8xf32>
    } else {
      scf.yield %sum : memref<8xf32>
    }
    memory.kill_object %sum : memref<8xf32>
    %cell = memory.alloc_tensor %arena[0] {alignment = 64 : i64} : memref<512xi8>
    scf.parallel (%i_1) = (%c0) to (%c8) step (%c1) {
      %5 = arith.constant 64 : index
      %6 = arith.muli %i_1, %5 : index
      %a = memref.load %chosen[%i_1] : memref<8xf32>
      %cell_1 = memref.view %cell[%6][] : memref<512xi8> to memref<f32>
      memref.store %a, %cell_1[] : memref<f32>
      %b = memref.load %cell_1[] : memref<f32>
      memory.kill_object %cell_1 : memref<f32>
      memref.store %b, %out[%i_1] : memref<8xf32>
      scf.reduce
    }
    memory.kill_object %chosen : memref<8xf32>
    memory.kill_object %cell : memref<512xi8>
    cf.cond_br %many, ^more, ^bb1
  ^bb1:
    memory.kill_object %arena : !memory.storage
    cf.br ^end
  ^more:
    %copy = memory.alloc_tensor %arena[0] : memref<8xf32>
    memory.kill_object %arena : !memory.storage
    memref.copy %out, %copy : memref<8xf32> to memref<8xf32>
    linalg.sub ins(%copy, %x : memref<8xf32>, memref<8xf32>) outs(%out : memref<8xf32>)
    memory.kill_object %copy : memref<8xf32>
    cf.br ^end
  ^end:
    func.return
  }
}

