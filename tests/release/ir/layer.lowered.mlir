builtin.module attributes {memory.laid_out} {
  func.func @main(%x: memref<?x4xf32> {memory.max_shape = array<i64: 4096, 4>, memory.min_shape = array<i64: 1, 4>}, %w: memref<4x64xf32> {memory.param}, %result: memref<?x4xf32> {memory.result = 0 : i64}) attributes {memory.streamed, memory.result_shapes = @main_result_shapes} {
    %arena = memref.alloc() {memory.arena, alignment = 64 : i64} : memref<24576xi8>
    %0, %1, %owner, %owner_1 = func.call @main_initialiser(%w) : (memref<4x64xf32>) -> (memref<4x4x16xf32>, memref<64x4xf32>, memref<?xi8>, memref<?xi8>)
    %2 = arith.constant 0 : index
    %3 = memref.dim %x, %2 : memref<?x4xf32>
    %4 = arith.constant 0 : index
    %5 = memref.dim %x, %4 : memref<?x4xf32>
    %6 = memref.reinterpret_cast %result to offset: [0], sizes: [%5, 4], strides: [4, 1] : memref<?x4xf32> to memref<?x4xf32>
    %7 = arith.constant 95 : index
    %8 = arith.addi %3, %7 : index
    %9 = arith.constant 96 : index
    %10 = arith.floordivsi %8, %9 : index
    %11 = arith.constant 1 : index
    scf.for %trip = %2 to %10 step %11 {
      %12 = arith.muli %trip, %9 : index
      %13 = arith.addi %12, %9 : index
      %14 = arith.minsi %13, %3 : index
      %15 = arith.constant -96 : index
      %16 = arith.muli %trip, %15 : index
      %17 = arith.addi %14, %16 : index
      %18 = arith.constant 0.000000e+00 : f32
      %19 = arith.constant 0 : index
      %20 = memref.view %arena[%19][] {memory.offset = 0 : i64} : memref<24576xi8> to memref<96x64xf32>
      %21 = memref.subview %20[0, 0] [%17, 64] [1, 1] : memref<96x64xf32> to memref<?x64xf32, strided<[64, 1]>>
      linalg.fill ins(%18 : f32) outs(%21 : memref<?x64xf32, strided<[64, 1]>>)
      %22 = memref.subview %x[%12, 0] [%17, 4] [1, 1] : memref<?x4xf32> to memref<?x4xf32, strided<[4, 1], offset: ?>>
      linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d2)>, affine_map<(d0, d1, d2) -> ((d1 floordiv 16), d2, (d1 mod 16))>, affine_map<(d0, d1, d2) -> (d0, d1)>], iterator_types = ["parallel", "parallel", "reduction"]} ins(%22, %0 : memref<?x4xf32, strided<[4, 1], offset: ?>>, memref<4x4x16xf32>) outs(%21 : memref<?x64xf32, strided<[64, 1]>>) {
      ^bb0(%23: f32, %24: f32, %25: f32):
        %26 = arith.mulf %23, %24 : f32
        %27 = arith.addf %25, %26 : f32
        linalg.yield %27 : f32
      }
      linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} outs(%21 : memref<?x64xf32, strided<[64, 1]>>) {
      ^bb0(%28: f32):
        %29 = math.tanh %28 : f32
        linalg.yield %29 : f32
      }
      %30 = memref.subview %6[%12, 0] [%17, 4] [1, 1] : memref<?x4xf32> to memref<?x4xf32, strided<[4, 1], offset: ?>>
      %31 = arith.constant 0.000000e+00 : f32
      linalg.fill ins(%31 : f32) outs(%30 : memref<?x4xf32, strided<[4, 1], offset: ?>>)
      %32 = memref.subview %20[0, 0] [%17, 64] [1, 1] : memref<96x64xf32> to memref<?x64xf32, strided<[64, 1]>>
      linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d2)>, affine_map<(d0, d1, d2) -> (d2, d1)>, affine_map<(d0, d1, d2) -> (d0, d1)>], iterator_types = ["parallel", "parallel", "reduction"]} ins(%32, %1 : memref<?x64xf32, strided<[64, 1]>>, memref<64x4xf32>) outs(%30 : memref<?x4xf32, strided<[4, 1], offset: ?>>) {
      ^bb0(%33: f32, %34: f32, %35: f32):
        %36 = arith.mulf %33, %34 : f32
        %37 = arith.addf %35, %36 : f32
        linalg.yield %37 : f32
      }
    }
    memref.dealloc %arena : memref<24576xi8>
    %38 = arith.constant -1 : i64
    func.call @add_references(%owner, %38) : (memref<?xi8>, i64) -> ()
    %39 = arith.constant -1 : i64
    func.call @add_references(%owner_1, %39) : (memref<?xi8>, i64) -> ()
    func.return
  }
  func.func private @main_result_shapes(%0: memref<?x4xf32>, %1: memref<4x64xf32>) -> index {
    %2 = arith.constant 0 : index
    %3 = memref.dim %0, %2 : memref<?x4xf32>
    func.return %3 : index
  }
  func.func private @main_initialiser(%0: memref<4x64xf32>) -> (memref<4x4x16xf32>, memref<64x4xf32>, memref<?xi8>, memref<?xi8>) attributes {memory.initialiser} {
    %1 = arith.constant 1024 : index
    %2 = arith.constant 64 : index
    %3 = arith.addi %1, %2 : index
    %owner = memref.alloc(%3) {alignment = 64 : i64} : memref<?xi8>
    %4 = arith.constant 1 : i64
    %5 = arith.constant 0 : index
    %6 = memref.view %owner[%5][] : memref<?xi8> to memref<i64>
    memref.store %4, %6[] : memref<i64>
    %7 = arith.constant 64 : index
    %storage = memref.view %owner[%7][%1] : memref<?xi8> to memref<?xi8>
    %8 = arith.constant 0 : index
    %9 = memref.view %storage[%8][] {memory.offset = 0 : i64} : memref<?xi8> to memref<4x4x16xf32>
    linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d1, ((d0 * 16) + d2))>, affine_map<(d0, d1, d2) -> (d0, d1, d2)>], iterator_types = ["parallel", "parallel", "parallel"]} ins(%0 : memref<4x64xf32>) outs(%9 : memref<4x4x16xf32>) {
    ^bb0(%10: f32, %11: f32):
      linalg.yield %10 : f32
    }
    %12 = arith.constant 1024 : index
    %13 = arith.constant 64 : index
    %14 = arith.addi %12, %13 : index
    %owner_1 = memref.alloc(%14) {alignment = 64 : i64} : memref<?xi8>
    %15 = arith.constant 1 : i64
    %16 = arith.constant 0 : index
    %17 = memref.view %owner_1[%16][] : memref<?xi8> to memref<i64>
    memref.store %15, %17[] : memref<i64>
    %18 = arith.constant 64 : index
    %storage_1 = memref.view %owner_1[%18][%12] : memref<?xi8> to memref<?xi8>
    %19 = arith.constant 0 : index
    %20 = memref.view %storage_1[%19][] {memory.offset = 0 : i64} : memref<?xi8> to memref<64x4xf32>
    linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d1, d0)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%0 : memref<4x64xf32>) outs(%20 : memref<64x4xf32>) {
    ^bb0(%21: f32, %22: f32):
      linalg.yield %21 : f32
    }
    func.return %9, %20, %owner, %owner_1 : memref<4x4x16xf32>, memref<64x4xf32>, memref<?xi8>, memref<?xi8>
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

