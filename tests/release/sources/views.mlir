// Globals, views, a DMA, memory spaces, and the marks that steer the planner.
!B = memref<8xf32>
!Near = memref<8xf32, "L1">
!Odd = memref<8xf32, strided<[2], offset: 1>>
memref.global "private" constant @steps : !B = dense<[0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]> {alignment = 64 : i64}
func.func @main(%x: !B, %n: index, %out: !B) {
  %c0 = arith.constant 0 : index
  %c8 = arith.constant 8 : index
  %steps = memref.get_global @steps : !B
  %tag = memref.alloc() {memory.no_reuse} : memref<1xi32>
  %near = memref.alloc() {memory.no_spill} : !Near
  memref.dma_start %x[%c0], %near[%c0], %c8, %tag[%c0] : !B, !Near, memref<1xi32>
  memref.dma_wait %tag[%c0], %c8 : memref<1xi32>
  %spilled = memref.alloc() : !Near
  linalg.add ins(%near, %steps : !Near, !B) outs(%spilled : !Near)
  %device = memref.alloc() {memory.device = 0} : !B
  memref.copy %spilled, %device : !Near to !B
  %strided = memref.alloc() : !Odd
  memref.copy %device, %strided : !B to !Odd
  %pinned = memref.alloc() {memory.offset = 256, alignment = 128} : memref<2x8xf32>
  linalg.broadcast ins(%strided : !Odd) outs(%pinned : memref<2x8xf32>) dimensions = [0]
  %flat = memref.collapse_shape %pinned [[0, 1]] : memref<2x8xf32> into memref<16xf32>
  %odd = memref.subview %flat[1] [8] [2] : memref<16xf32> to !Odd
  %loose = memref.cast %odd : !Odd to memref<?xf32, strided<[?], offset: ?>>
  %square = memref.expand_shape %out [[0, 1]] output_shape [2, 4] : !B into memref<2x4xf32>
  %again = memref.reinterpret_cast %square to offset: [0], sizes: [8], strides: [1] : memref<2x4xf32> to !B
  affine.for %i = 0 to 8 {
    %value = affine.load %loose[7 - %i] : memref<?xf32, strided<[?], offset: ?>>
    affine.store %value, %again[%i] : !B
  }
  return
}
