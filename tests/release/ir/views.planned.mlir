builtin.module {
  memref.global "private" constant @steps : memref<8xf32> = dense<[0.000000e+00, 1.000000e+00, 2.000000e+00, 3.000000e+00, 4.000000e+00, 5.000000e+00, 6.000000e+00, 7.000000e+00]> {alignment = 64 : i64}
  func.func @main(%x: memref<8xf32>, %n: index, %out: memref<8xf32>) {
    %arena = memory.alloc_storage(32) {memory.arena, memory.base = 32768 : i64, alignment = 4 : i64, scope = "L1"}
    %arena_1 = memory.alloc_storage(320) {memory.arena, alignment = 128 : i64}
    %arena_2 = memory.alloc_storage(32) {memory.arena, alignment = 4 : i64, scope = "L2"}
    %arena_3 = memory.alloc_storage(32) {memory.arena, alignment = 4 : i64, device = 0 : i64}
    %c0 = arith.constant 0 : index
    %c8 = arith.constant 8 : index
    %steps = memref.get_global @steps : memref<8xf32>
    %tag = memory.alloc_tensor %arena_1[64] {memory.no_reuse} : memref<1xi32>
    %near = memory.alloc_tensor %arena[0] {memory.no_spill} : memref<8xf32, "L1">
    memref.dma_start %x[%c0], %near[%c0], %c8, %tag[%c0] : memref<8xf32>, memref<8xf32, "L1">, memref<1xi32>
    memref.dma_wait %tag[%c0], %c8 : memref<1xi32>
    %spilled = memory.alloc_tensor %arena_2[0] : memref<8xf32, "L2">
    linalg.add ins(%near, %steps : memref<8xf32, "L1">, memref<8xf32>) outs(%spilled : memref<8xf32, "L2">)
    %device = memory.alloc_tensor %arena_3[0] {memory.device = 0 : i64} : memref<8xf32>
    memref.copy %spilled, %device : memref<8xf32, "L2"> to memref<8xf32>
    %strided = memory.alloc_tensor %arena_1[0] : memref<8xf32, strided<[2], offset: 1>>
    memref.copy %device, %strided : memref<8xf32> to memref<8xf32, strided<[2], offset: 1>>
    %pinned = memory.alloc_tensor %arena_1[256] {alignment = 128 : i64} : memref<2x8xf32>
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
    func.return
  }
}

