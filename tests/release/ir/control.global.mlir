builtin.module {
  "memref.global"() <{sym_name = "main_arena", type = memref<672xi8>, initial_value, sym_visibility = "private", alignment = 64 : i64}> : () -> ()
  func.func @main(%x: memref<8xf32>, %n: index, %out: memref<8xf32>) {
    %arena = memref.get_global @main_arena : memref<672xi8> {memory.arena}
    %0 = arith.constant 0 : index
    %1 = arith.constant -1 : index
    %2 = arith.constant 1 : index
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c8 = arith.constant 8 : index
    %3 = arith.constant 512 : index
    %first = memref.view %arena[%3][] {memory.offset = 512 : i64} : memref<672xi8> to memref<8xf32>
    memref.copy %x, %first : memref<8xf32> to memref<8xf32>
    %4 = arith.constant 576 : index
    %next = memref.view %arena[%4][] {memory.offset = 576 : i64} : memref<672xi8> to memref<8xf32>
    %sum, %slot = scf.for %i = %c0 to %n step %c1 iter_args(%last = %first, %slot_1 = %0) -> (memref<8xf32>, index) {
      %5 = arith.cmpi ne, %slot_1, %0 : index
      %6 = arith.select %5, %0, %2 : index
      %next_1 = arith.select %5, %first, %next : memref<8xf32>
      linalg.add ins(%last, %x : memref<8xf32>, memref<8xf32>) outs(%next_1 : memref<8xf32>)
      memory.kill_object %last : memref<8xf32>
      scf.yield %next_1, %6 : memref<8xf32>, index
    }
    memory.kill_object %first : memref<8xf32>
    memory.kill_object %next : memref<8xf32>
    %many = arith.cmpi sgt, %n, %c1 : index
    %chosen = scf.if %many -> (memref<8xf32>) {
      %7 = arith.constant 640 : index
      %square = memref.view %arena[%7][] {memory.offset = 640 : i64} : memref<672xi8> to memref<8xf32>
      linalg.mul ins(%sum, %sum : memref<8xf32>, memref<8xf32>) outs(%square : memref<8xf32>)
      scf.yield %square : memref<8xf32>
    } else {
      scf.yield %sum : memref<8xf32>
    }
    memory.kill_object %sum : memref<8xf32>
    %8 = arith.constant 0 : index
    %cell = memref.view %arena[%8][] {memory.offset = 0 : i64} : memref<672xi8> to memref<512xi8>
    scf.parallel (%i_1) = (%c0) to (%c8) step (%c1) {
      %9 = arith.constant 64 : index
      %10 = arith.muli %i_1, %9 : index
      %a = memref.load %chosen[%i_1] : memref<8xf32>
      %cell_1 = memref.view %cell[%10][] : memref<512xi8> to memref<f32>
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
    cf.br ^end
  ^more:
    %11 = arith.constant 0 : index
    %copy = memref.view %arena[%11][] {memory.offset = 0 : i64} : memref<672xi8> to memref<8xf32>
    memref.copy %out, %copy : memref<8xf32> to memref<8xf32>
    linalg.sub ins(%copy, %x : memref<8xf32>, memref<8xf32>) outs(%out : memref<8xf32>)
    memory.kill_object %copy : memref<8xf32>
    cf.br ^end
  ^end:
    func.return
  }
}

