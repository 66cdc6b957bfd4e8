builtin.module {
  func.func @main(%x: memref<8xf32>, %n: index, %out: memref<8xf32>) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c8 = arith.constant 8 : index
    %0 = arith.constant 32 : index
    %1 = arith.constant 64 : index
    %2 = arith.addi %0, %1 : index
    %owner = memref.alloc(%2) {alignment = 64 : i64} : memref<?xi8>
    %3 = arith.constant 1 : i64
    %4 = arith.constant 0 : index
    %5 = memref.view %owner[%4][] : memref<?xi8> to memref<i64>
    memref.store %3, %5[] : memref<i64>
    %6 = arith.constant 64 : index
    %storage = memref.view %owner[%6][%0] : memref<?xi8> to memref<?xi8>
    %7 = arith.constant 0 : index
    %first = memref.view %storage[%7][] {memory.offset = 0 : i64} : memref<?xi8> to memref<8xf32>
    memref.copy %x, %first : memref<8xf32> to memref<8xf32>
    %8 = arith.constant 1 : i64
    func.call @add_references(%owner, %8) : (memref<?xi8>, i64) -> ()
    %sum, %owner_1 = scf.for %i = %c0 to %n step %c1 iter_args(%last = %first, %owner_2 = %owner) -> (memref<8xf32>, memref<?xi8>) {
      %9 = arith.constant 32 : index
      %10 = arith.constant 64 : index
      %11 = arith.addi %9, %10 : index
      %owner_3 = memref.alloc(%11) {alignment = 64 : i64} : memref<?xi8>
      %12 = arith.constant 1 : i64
      %13 = arith.constant 0 : index
      %14 = memref.view %owner_3[%13][] : memref<?xi8> to memref<i64>
      memref.store %12, %14[] : memref<i64>
      %15 = arith.constant 64 : index
      %storage_1 = memref.view %owner_3[%15][%9] : memref<?xi8> to memref<?xi8>
      %16 = arith.constant 0 : index
      %next = memref.view %storage_1[%16][] {memory.offset = 0 : i64} : memref<?xi8> to memref<8xf32>
      linalg.add ins(%last, %x : memref<8xf32>, memref<8xf32>) outs(%next : memref<8xf32>)
      %17 = arith.constant -1 : i64
      func.call @add_references(%owner_2, %17) : (memref<?xi8>, i64) -> ()
      scf.yield %next, %owner_3 : memref<8xf32>, memref<?xi8>
    }
    %18 = arith.constant -1 : i64
    func.call @add_references(%owner, %18) : (memref<?xi8>, i64) -> ()
    %many = arith.cmpi sgt, %n, %c1 : index
    %chosen, %owner_4 = scf.if %many -> (memref<8xf32>, memref<?xi8>) {
      %19 = arith.constant 32 : index
      %20 = arith.constant 64 : index
      %21 = arith.addi %19, %20 : index
      %owner_5 = memref.alloc(%21) {alignment = 64 : i64} : memref<?xi8>
      %22 = arith.constant 1 : i64
      %23 = arith.constant 0 : index
      %24 = memref.view %owner_5[%23][] : memref<?xi8> to memref<i64>
      memref.store %22, %24[] : memref<i64>
      %25 = arith.constant 64 : index
      %storage_2 = memref.view %owner_5[%25][%19] : memref<?xi8> to memref<?xi8>
      %26 = arith.constant 0 : index
      %square = memref.view %storage_2[%26][] {memory.offset = 0 : i64} : memref<?xi8> to memref<8xf32>
      linalg.mul ins(%sum, %sum : memref<8xf32>, memref<8xf32>) outs(%square : memref<8xf32>)
      scf.yield %square, %owner_5 : memref<8xf32>, memref<?xi8>
    } else {
      %27 = arith.constant 1 : i64
      func.call @add_references(%owner_1, %27) : (memref<?xi8>, i64) -> ()
      scf.yield %sum, %owner_1 : memref<8xf32>, memref<?xi8>
    }
    %28 = arith.constant -1 : i64
    func.call @add_references(%owner_1, %28) : (memref<?xi8>, i64) -> ()
    scf.parallel (%i_1) = (%c0) to (%c8) step (%c1) {
      %cell = memref.alloc() {alignment = 64 : i64} : memref<f32>
      %a = memref.load %chosen[%i_1] : memref<8xf32>
      memref.store %a, %cell[] : memref<f32>
      %b = memref.load %cell[] : memref<f32>
      memref.dealloc %cell : memref<f32>
      memref.store %b, %out[%i_1] : memref<8xf32>
      scf.reduce
    }
    %29 = arith.constant -1 : i64
    func.call @add_references(%owner_4, %29) : (memref<?xi8>, i64) -> ()
    cf.cond_br %many, ^more, ^bb1
  ^bb1:
    cf.br ^end
  ^more:
    %copy = memref.alloc() {alignment = 64 : i64} : memref<8xf32>
    memref.copy %out, %copy : memref<8xf32> to memref<8xf32>
    linalg.sub ins(%copy, %x : memref<8xf32>, memref<8xf32>) outs(%out : memref<8xf32>)
    memref.dealloc %copy : memref<8xf32>
    cf.br ^end
  ^end:
    func.return
  }
  func.func private @add_references(%owner: memref<?xi8>, %change: i64) {
    %0 = arith.constant 0 : index
    %1 = memref.dim %owner, %0 : memref<?xi8>
    %2 = arith.cmpi ne, %1, %0 : index
    scf.if %2 {
      %3 = arith.constant 0 : index
      %4 = memref.view %owner[%3][] : memref<?xi8> to memref<i64>
      %5 = memref.atomic_rmw addi %change, %4[] : (i64, memref<i64>) -> i64
      %6 = arith.addi %5, %change : i64
      %7 = arith.constant 0 : i64
      %8 = arith.cmpi eq, %6, %7 : i64
      scf.if %8 {
        memref.dealloc %owner : memref<?xi8>
      }
    }
    func.return
  }
}

