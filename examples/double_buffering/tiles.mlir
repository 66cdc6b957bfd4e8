// Works through eight tiles. Each is fetched while the one before it is computed.
!rows = memref<56x64xf32, strided<[64, 1], offset: ?>>
!tile = memref<56x64xf32, "spm">
!banked = memref<56x64xf32, #npu.banked, "spm">

func.func @main(%in: memref<448x64xf32>, %out: memref<448x64xf32>) {
  %start = arith.constant 0 : index
  %height = arith.constant 56 : index
  %last = arith.constant 392 : index
  %end = arith.constant 448 : index

  %first = memref.alloc() : !tile
  %top = memref.subview %in[%start, 0] [56, 64] [1, 1] : memref<448x64xf32> to !rows
  %fetch = npu.dma %top to %first : !rows to !tile

  %left:2 = scf.for %row = %start to %end step %height
      iter_args(%tile = %first, %arriving = %fetch) -> (!tile, !npu.token) {
    %below = arith.addi %row, %height : index
    %ahead = arith.minsi %below, %last : index
    %source = memref.subview %in[%ahead, 0] [56, 64] [1, 1] : memref<448x64xf32> to !rows
    %next = memref.alloc() : !tile
    %prefetch = npu.dma %source to %next : !rows to !tile

    npu.wait %arriving
    %transposed = memref.alloc() : !banked
    npu.compute %tile to %transposed : !tile to !banked
    %result = memref.alloc() : !tile
    npu.compute %transposed to %result : !banked to !tile

    %target = memref.subview %out[%row, 0] [56, 64] [1, 1] : memref<448x64xf32> to !rows
    %store = npu.dma %result to %target : !tile to !rows
    npu.wait %store
    scf.yield %next, %prefetch : !tile, !npu.token
  }
  npu.wait %left#1
  return
}
