builtin.module {
  memref.global "private" constant @steps : memref<8xf32> = dense<[0.000000e+00, 1.000000e+00, 2.000000e+00, 3.000000e+00, 4.000000e+00, 5.000000e+00, 6.000000e+00, 7.000000e+00]> {alignment = 64 : i64}
  func.func @main(%x: memref<8xf32>, %n: index, %out: memref<8xf32>) {
    %arena = memref.alloc() {memory.arena, memory.base = 32768 : i64, memory.device = -1 : i64, memory.scope = "L1", alignment = 4 : i64} : memref<32xi8, "L1">
    %arena_1 = memref.alloc() {memory.arena, alignment = 128 : i64} : memref<320xi8>
    %arena_2 = memref.alloc() {memory.arena, memory.device = -1 : i64, memory.scope = "L2", alignment = 4 : i64} : memref<32xi8, "L2">
    %arena_3 = memref.alloc() {memory.arena, memory.device = 0 : i64, memory.scope = "global", alignment = 4 : i64} : memref<32xi8>
    %c0 = arith.constant 0 : index
    %c8 = arith.constant 8 : index
    %steps = memref.get_global @steps : memref<8xf32>
    %0 = arith.constant 64 : index
    %tag = memref.view %arena_1[%0][] {memory.offset = 64 : i64} : memref<320xi8> to memref<1xi32>
    %1 = arith.constant 0 : index
    %near = memref.view %arena[%1][] {memory.offset = 0 : i64} : memref<32xi8, "L1"> to memref<8xf32, "L1">
    memref.dma_start %x[%c0], %near[%c0], %c8, %tag[%c0] : memref<8xf32>, memref<8xf32, "L1">, memref<1xi32>
    memref.dma_wait %tag[%c0], %c8 : memref<1xi32>
    %2 = arith.constant 0 : index
    %spilled = memref.view %arena_2[%2][] {memory.offset = 0 : i64} : memref<32xi8, "L2"> to memref<8xf32, "L2">
    linalg.add ins(%near, %steps : memref<8xf32, "L1">, memref<8xf32>) outs(%spilled : memref<8xf32, "L2">)
    memref.dealloc %arena : memref<32xi8, "L1">
    %3 = arith.constant 0 : index
    %device = memref.view %arena_3[%3][] {memory.offset = 0 : i64} : memref<32xi8> to memref<8xf32>
    memref.copy %spilled, %device : memref<8xf32, "L2"> to memref<8xf32>
    memref.dealloc %arena_2 : memref<32xi8, "L2">
    %4 = arith.constant 0 : index
    %5 = memref.view %arena_1[%4][] {memory.offset = 0 : i64} : memref<320xi8> to memref<16xf32>
    %strided = memref.reinterpret_cast %5 to offset: [1], sizes: [8], strides: [2] : memref<16xf32> to memref<8xf32, strided<[2], offset: 1>>
    memref.copy %device, %strided : memref<8xf32> to memref<8xf32, strided<[2], offset: 1>>
    memref.dealloc %arena_3 : memref<32xi8>
    %6 = arith.constant 256 : index
    %pinned = memref.view %arena_1[%6][] {memory.offset = 256 : i64} : memref<320xi8> to memref<2x8xf32>
    linalg.broadcast ins(%strided : memref<8xf32, strided<[2], offset: 1>>) outs(%pinned : memref<2x8xf32>) dimensions = [0]
    %square = memref.expand_shape %out [[0 : i64, 1 : i64]] output_shape [2, 4] : memref<8xf32> into memref<2x4xf32>
    %again = memref.reinterpret_cast %square to offset: [0], sizes: [8], strides: [1] : memref<2x4xf32> to memref<8xf32>
    %flat = memref.collapse_shape %pinned [[0 : i64, 1 : i64]] : memref<2x8xf32> into memref<16xf32>
    %odd = memref.subview %flat[1] [8] [2] : memref<16xf32> to memref<8xf32, strided<[2], offset: 1>>
    %loose = memref.cast %odd : memref<8xf32, strided<[2], offset: 1>> to memref<?xf32, strided<[?], offset: ?>>
    affine.for %i = 0 to 8 {
      %value = affine.load %loose[((%i * -1) + 7)] : memref<?xf32, strided<[?], offset: ?>>
      affine.store %value, %again[%i] : memref<8xf32>
    }
    memref.dealloc %arena_1 : memref<320xi8>
    func.return
  }
}

