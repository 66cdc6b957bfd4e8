builtin.module attributes {memory.laid_out} {
  func.func @main(%x: memref<?x4xf32> {memory.max_shape = array<i64: 4096, 4>, memory.min_shape = array<i64: 1, 4>}, %w: memref<4x64xf32> {memory.param}, %result: memref<?x4xf32> {memory.result = 0 : i64}) attributes {memory.streamed, memory.result_shapes = @main_result_shapes} {
    %arena = memory.alloc_storage(24576) {memory.arena}
    %0, %1 = func.call @main_initialiser(%w) : (memref<4x64xf32>) -> (memref<4x4x16xf32>, memref<64x4xf32>)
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
      %19 = memory.alloc_tensor %arena[0] : memref<96x64xf32>
      %20 = memref.subview %19[0, 0] [%17, 64] [1, 1] : memref<96x64xf32> to memref<?x64xf32, strided<[64, 1]>>
      linalg.fill ins(%18 : f32) outs(%20 : memref<?x64xf32, strided<[64, 1]>>)
      %21 = memref.subview %x[%12, 0] [%17, 4] [1, 1] : memref<?x4xf32> to memref<?x4xf32, strided<[4, 1], offset: ?>>
      linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d2)>, affine_map<(d0, d1, d2) -> ((d1 floordiv 16), d2, (d1 mod 16))>, affine_map<(d0, d1, d2) -> (d0, d1)>], iterator_types = ["parallel", "parallel", "reduction"]} ins(%21, %0 : memref<?x4xf32, strided<[4, 1], offset: ?>>, memref<4x4x16xf32>) outs(%20 : memref<?x64xf32, strided<[64, 1]>>) {
      ^bb0(%22: f32, %23: f32, %24: f32):
        %25 = arith.mulf %22, %23 : f32
        %26 = arith.addf %24, %25 : f32
        linalg.yield %26 : f32
      }
      linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} outs(%20 : memref<?x64xf32, strided<[64, 1]>>) {
      ^bb0(%27: f32):
        %28 = math.tanh %27 : f32
        linalg.yield %28 : f32
      }
      %29 = memref.subview %6[%12, 0] [%17, 4] [1, 1] : memref<?x4xf32> to memref<?x4xf32, strided<[4, 1], offset: ?>>
      %30 = arith.constant 0.000000e+00 : f32
      linalg.fill ins(%30 : f32) outs(%29 : memref<?x4xf32, strided<[4, 1], offset: ?>>)
      %31 = memref.subview %19[0, 0] [%17, 64] [1, 1] : memref<96x64xf32> to memref<?x64xf32, strided<[64, 1]>>
      linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d2)>, affine_map<(d0, d1, d2) -> (d2, d1)>, affine_map<(d0, d1, d2) -> (d0, d1)>], iterator_types = ["parallel", "parallel", "reduction"]} ins(%31, %1 : memref<?x64xf32, strided<[64, 1]>>, memref<64x4xf32>) outs(%29 : memref<?x4xf32, strided<[4, 1], offset: ?>>) {
      ^bb0(%32: f32, %33: f32, %34: f32):
        %35 = arith.mulf %32, %33 : f32
        %36 = arith.addf %34, %35 : f32
        linalg.yield %36 : f32
      }
    }
    func.return
  }
  func.func private @main_result_shapes(%0: memref<?x4xf32>, %1: memref<4x64xf32>) -> index {
    %2 = arith.constant 0 : index
    %3 = memref.dim %0, %2 : memref<?x4xf32>
    func.return %3 : index
  }
  func.func private @main_initialiser(%0: memref<4x64xf32>) -> (memref<4x4x16xf32>, memref<64x4xf32>) attributes {memory.initialiser} {
    %1 = memref.alloc() {memory.unplanned = "it is returned"} : memref<4x4x16xf32>
    linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d1, ((d0 * 16) + d2))>, affine_map<(d0, d1, d2) -> (d0, d1, d2)>], iterator_types = ["parallel", "parallel", "parallel"]} ins(%0 : memref<4x64xf32>) outs(%1 : memref<4x4x16xf32>) {
    ^bb0(%2: f32, %3: f32):
      linalg.yield %2 : f32
    }
    %4 = memref.alloc() {memory.unplanned = "it is returned"} : memref<64x4xf32>
    linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d1, d0)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%0 : memref<4x64xf32>) outs(%4 : memref<64x4xf32>) {
    ^bb0(%5: f32, %6: f32):
      linalg.yield %5 : f32
    }
    func.return %1, %4 : memref<4x4x16xf32>, memref<64x4xf32>
  }
}

