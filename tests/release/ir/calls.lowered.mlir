builtin.module {
  func.func private @keep(memref<1xf32> {memory.captures}) -> ()
  func.func private @double(%x: memref<?xf32>, %arena: memref<?xi8> {memory.arena}, %start: index) {
    %0 = arith.constant 0 : index
    %1 = memref.dim %x, %0 : memref<?xf32>
    %2 = arith.constant 15 : index
    %3 = arith.addi %1, %2 : index
    %4 = arith.constant 16 : index
    %5 = arith.floordivsi %3, %4 : index
    %6 = arith.constant 64 : index
    %7 = arith.muli %5, %6 {memory.frame_size} : index
    %c0 = arith.constant 0 : index
    %size = memref.dim %x, %c0 : memref<?xf32>
    %t = memref.view %arena[%start][%size] : memref<?xi8> to memref<?xf32>
    memref.copy %x, %t : memref<?xf32> to memref<?xf32>
    linalg.add ins(%t, %t : memref<?xf32>, memref<?xf32>) outs(%x : memref<?xf32>)
    func.return
  }
  func.func private @square(%x: memref<?xf32> {memory.max_shape = array<i64: 16>}, %arena: memref<?xi8> {memory.arena}, %start: index) {
    %c0 = arith.constant 0 : index
    %size = memref.dim %x, %c0 : memref<?xf32>
    %t = memref.view %arena[%start][%size] : memref<?xi8> to memref<?xf32>
    memref.copy %x, %t : memref<?xf32> to memref<?xf32>
    linalg.mul ins(%t, %t : memref<?xf32>, memref<?xf32>) outs(%x : memref<?xf32>)
    func.return
  }
  func.func private @count(%n: index) -> f32 {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %one = arith.constant 1.000000e+00 : f32
    %t = memref.alloc() {alignment = 64 : i64} : memref<f32>
    memref.store %one, %t[] : memref<f32>
    %more = arith.cmpi sgt, %n, %c0 : index
    scf.if %more {
      %less = arith.subi %n, %c1 : index
      %rest = func.call @count(%less) : (index) -> f32
      %sum = arith.addf %rest, %one : f32
      memref.store %sum, %t[] : memref<f32>
    }
    %total = memref.load %t[] : memref<f32>
    memref.dealloc %t : memref<f32>
    func.return %total : f32
  }
  func.func @main(%x: memref<?xf32>, %n: index {memory.range = array<i64: 0, 9>}, %out: memref<?xf32>) {
    %0 = arith.constant 0 : index
    %1 = memref.dim %out, %0 : memref<?xf32>
    %2 = arith.constant 15 : index
    %3 = arith.addi %1, %2 : index
    %4 = arith.constant 16 : index
    %5 = arith.floordivsi %3, %4 : index
    %6 = arith.constant 64 : index
    %7 = arith.muli %5, %6 : index
    %8 = arith.constant 128 : index
    %9 = arith.addi %7, %8 : index
    %arena = memref.alloc(%9) {memory.arena, alignment = 64 : i64} : memref<?xi8>
    %count = func.call @count(%n) : (index) -> f32
    %10 = arith.constant 64 : index
    %kept = memref.view %arena[%10][] {memory.offset = 64 : i64} : memref<?xi8> to memref<1xf32>
    linalg.fill ins(%count : f32) outs(%kept : memref<1xf32>)
    func.call @keep(%kept) : (memref<1xf32>) -> ()
    linalg.fill ins(%count : f32) outs(%out : memref<?xf32>)
    linalg.add ins(%x, %out : memref<?xf32>, memref<?xf32>) outs(%out : memref<?xf32>)
    %11 = arith.constant 0 : index
    %12 = memref.dim %out, %11 : memref<?xf32>
    %13 = arith.constant 15 : index
    %14 = arith.addi %12, %13 : index
    %15 = arith.constant 16 : index
    %16 = arith.floordivsi %14, %15 : index
    %17 = arith.constant 64 : index
    %18 = arith.muli %16, %17 : index
    func.call @double(%out, %arena, %8) {memory.frames = array<i64: -1>} : (memref<?xf32>, memref<?xi8>, index) -> ()
    %19 = arith.constant 0 : index
    %20 = memref.dim %out, %19 : memref<?xf32>
    %21 = arith.constant 16 : index
    %22 = arith.cmpi sle, %20, %21 : index
    cf.assert %22, "expected dimension 0 of argument 0 of @square to be at most 16"
    func.call @square(%out, %arena, %0) {memory.bounds_checked, memory.frames = array<i64: 64>} : (memref<?xf32>, memref<?xi8>, index) -> ()
    memref.dealloc %arena : memref<?xi8>
    func.return
  }
}

