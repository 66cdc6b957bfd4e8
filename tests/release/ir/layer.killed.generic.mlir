"builtin.module"() ({
  "func.func"() <{sym_name = "main", function_type = (memref<?x4xf32>, memref<4x64xf32>, memref<?x4xf32>) -> (), arg_attrs = [{memory.max_shape = array<i64: 4096, 4>, memory.min_shape = array<i64: 1, 4>}, {memory.param}, {memory.result = 0 : i64}]}> ({
  ^bb0(%x: memref<?x4xf32>, %w: memref<4x64xf32>, %result: memref<?x4xf32>):
    %arena = "memory.alloc_storage"() <{static_size = 24576 : i64, alignment = 64 : i64, device = -1 : i64, scope = "global", element_type = i8}> {memory.arena} : () -> !memory.storage
    %0, %1 = "func.call"(%w) <{callee = @main_initialiser}> : (memref<4x64xf32>) -> (memref<4x4x16xf32>, memref<64x4xf32>)
    %2 = "arith.constant"() <{value = 0 : index}> : () -> index
    %3 = "memref.dim"(%x, %2) : (memref<?x4xf32>, index) -> index
    %4 = "arith.constant"() <{value = 0 : index}> : () -> index
    %5 = "memref.dim"(%x, %4) : (memref<?x4xf32>, index) -> index
    %6 = "memref.reinterpret_cast"(%result, %5) <{static_offsets = array<i64: 0>, static_sizes = array<i64: -9223372036854775808, 4>, static_strides = array<i64: 4, 1>, operandSegmentSizes = array<i32: 1, 0, 1, 0>}> : (memref<?x4xf32>, index) -> memref<?x4xf32>
    %7 = "arith.constant"() <{value = 95 : index}> : () -> index
    %8 = "arith.addi"(%3, %7) <{overflowFlags = #arith.overflow<none>}> : (index, index) -> index
    %9 = "arith.constant"() <{value = 96 : index}> : () -> index
    %10 = "arith.floordivsi"(%8, %9) : (index, index) -> index
    %11 = "arith.constant"() <{value = 1 : index}> : () -> index
    "scf.for"(%2, %10, %11) ({
    ^bb0(%trip: index):
      %12 = "arith.muli"(%trip, %9) <{overflowFlags = #arith.overflow<none>}> : (index, index) -> index
      %13 = "arith.addi"(%12, %9) <{overflowFlags = #arith.overflow<none>}> : (index, index) -> index
      %14 = "arith.minsi"(%13, %3) : (index, index) -> index
      %15 = "arith.constant"() <{value = -96 : index}> : () -> index
      %16 = "arith.muli"(%trip, %15) <{overflowFlags = #arith.overflow<none>}> : (index, index) -> index
      %17 = "arith.addi"(%14, %16) <{overflowFlags = #arith.overflow<none>}> : (index, index) -> index
      %18 = "arith.constant"() <{value = 0.000000e+00 : f32}> : () -> f32
      %19 = "memory.alloc_tensor"(%arena) <{static_offset = 0 : i64, operandSegmentSizes = array<i32: 1, 0, 0>}> : (!memory.storage) -> memref<96x64xf32>
      %20 = "memref.subview"(%19, %17) <{static_offsets = array<i64: 0, 0>, static_sizes = array<i64: -9223372036854775808, 64>, static_strides = array<i64: 1, 1>, operandSegmentSizes = array<i32: 1, 0, 1, 0>}> : (memref<96x64xf32>, index) -> memref<?x64xf32, strided<[64, 1]>>
      "linalg.fill"(%18, %20) <{operandSegmentSizes = array<i32: 1, 1>}> ({
      ^bb0(%21: f32, %22: f32):
        "linalg.yield"(%21) : (f32) -> ()
      }) : (f32, memref<?x64xf32, strided<[64, 1]>>) -> ()
      %23 = "memref.subview"(%x, %12, %17) <{static_offsets = array<i64: -9223372036854775808, 0>, static_sizes = array<i64: -9223372036854775808, 4>, static_strides = array<i64: 1, 1>, operandSegmentSizes = array<i32: 1, 1, 1, 0>}> : (memref<?x4xf32>, index, index) -> memref<?x4xf32, strided<[4, 1], offset: ?>>
      "linalg.generic"(%23, %0, %20) <{indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d2)>, affine_map<(d0, d1, d2) -> ((d1 floordiv 16), d2, (d1 mod 16))>, affine_map<(d0, d1, d2) -> (d0, d1)>], iterator_types = [#linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>, #linalg.iterator_type<reduction>], operandSegmentSizes = array<i32: 2, 1>}> ({
      ^bb0(%24: f32, %25: f32, %26: f32):
        %27 = "arith.mulf"(%24, %25) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
        %28 = "arith.addf"(%26, %27) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
        "linalg.yield"(%28) : (f32) -> ()
      }) : (memref<?x4xf32, strided<[4, 1], offset: ?>>, memref<4x4x16xf32>, memref<?x64xf32, strided<[64, 1]>>) -> ()
      "linalg.generic"(%20) <{indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>], iterator_types = [#linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>], operandSegmentSizes = array<i32: 0, 1>}> ({
      ^bb0(%29: f32):
        %30 = "math.tanh"(%29) <{fastmath = #arith.fastmath<none>}> : (f32) -> f32
        "linalg.yield"(%30) : (f32) -> ()
      }) : (memref<?x64xf32, strided<[64, 1]>>) -> ()
      "memory.kill_object"(%20) : (memref<?x64xf32, strided<[64, 1]>>) -> ()
      %31 = "memref.subview"(%6, %12, %17) <{static_offsets = array<i64: -9223372036854775808, 0>, static_sizes = array<i64: -9223372036854775808, 4>, static_strides = array<i64: 1, 1>, operandSegmentSizes = array<i32: 1, 1, 1, 0>}> : (memref<?x4xf32>, index, index) -> memref<?x4xf32, strided<[4, 1], offset: ?>>
      %32 = "arith.constant"() <{value = 0.000000e+00 : f32}> : () -> f32
      "linalg.fill"(%32, %31) <{operandSegmentSizes = array<i32: 1, 1>}> ({
      ^bb0(%33: f32, %34: f32):
        "linalg.yield"(%33) : (f32) -> ()
      }) : (f32, memref<?x4xf32, strided<[4, 1], offset: ?>>) -> ()
      %35 = "memref.subview"(%19, %17) <{static_offsets = array<i64: 0, 0>, static_sizes = array<i64: -9223372036854775808, 64>, static_strides = array<i64: 1, 1>, operandSegmentSizes = array<i32: 1, 0, 1, 0>}> : (memref<96x64xf32>, index) -> memref<?x64xf32, strided<[64, 1]>>
      "memory.kill_object"(%19) : (memref<96x64xf32>) -> ()
      "linalg.generic"(%35, %1, %31) <{indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d2)>, affine_map<(d0, d1, d2) -> (d2, d1)>, affine_map<(d0, d1, d2) -> (d0, d1)>], iterator_types = [#linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>, #linalg.iterator_type<reduction>], operandSegmentSizes = array<i32: 2, 1>}> ({
      ^bb0(%36: f32, %37: f32, %38: f32):
        %39 = "arith.mulf"(%36, %37) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
        %40 = "arith.addf"(%38, %39) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
        "linalg.yield"(%40) : (f32) -> ()
      }) : (memref<?x64xf32, strided<[64, 1]>>, memref<64x4xf32>, memref<?x4xf32, strided<[4, 1], offset: ?>>) -> ()
      "memory.kill_object"(%35) : (memref<?x64xf32, strided<[64, 1]>>) -> ()
      "scf.yield"() : () -> ()
    }) : (index, index, index) -> ()
    "memory.kill_object"(%arena) : (!memory.storage) -> ()
    "memory.kill_object"(%0) : (memref<4x4x16xf32>) -> ()
    "memory.kill_object"(%1) : (memref<64x4xf32>) -> ()
    "func.return"() : () -> ()
  }) {memory.streamed, memory.result_shapes = @main_result_shapes} : () -> ()
  "func.func"() <{sym_name = "main_result_shapes", function_type = (memref<?x4xf32>, memref<4x64xf32>) -> index, sym_visibility = "private"}> ({
  ^bb0(%0: memref<?x4xf32>, %1: memref<4x64xf32>):
    %2 = "arith.constant"() <{value = 0 : index}> : () -> index
    %3 = "memref.dim"(%0, %2) : (memref<?x4xf32>, index) -> index
    "func.return"(%3) : (index) -> ()
  }) : () -> ()
  "func.func"() <{sym_name = "main_initialiser", function_type = (memref<4x64xf32>) -> (memref<4x4x16xf32>, memref<64x4xf32>), sym_visibility = "private"}> ({
  ^bb0(%0: memref<4x64xf32>):
    %storage = "memory.alloc_storage"() <{static_size = 1024 : i64, alignment = 64 : i64, device = -1 : i64, scope = "global", element_type = f32}> : () -> !memory.storage
    %1 = "memory.alloc_tensor"(%storage) <{static_offset = 0 : i64, operandSegmentSizes = array<i32: 1, 0, 0>}> {memory.unplanned = "it is returned"} : (!memory.storage) -> memref<4x4x16xf32>
    "memory.kill_object"(%storage) : (!memory.storage) -> ()
    "linalg.generic"(%0, %1) <{indexing_maps = [affine_map<(d0, d1, d2) -> (d1, ((d0 * 16) + d2))>, affine_map<(d0, d1, d2) -> (d0, d1, d2)>], iterator_types = [#linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>], operandSegmentSizes = array<i32: 1, 1>}> ({
    ^bb0(%2: f32, %3: f32):
      "linalg.yield"(%2) : (f32) -> ()
    }) : (memref<4x64xf32>, memref<4x4x16xf32>) -> ()
    %storage_1 = "memory.alloc_storage"() <{static_size = 1024 : i64, alignment = 64 : i64, device = -1 : i64, scope = "global", element_type = f32}> : () -> !memory.storage
    %4 = "memory.alloc_tensor"(%storage_1) <{static_offset = 0 : i64, operandSegmentSizes = array<i32: 1, 0, 0>}> {memory.unplanned = "it is returned"} : (!memory.storage) -> memref<64x4xf32>
    "memory.kill_object"(%storage_1) : (!memory.storage) -> ()
    "linalg.generic"(%0, %4) <{indexing_maps = [affine_map<(d0, d1) -> (d1, d0)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = [#linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>], operandSegmentSizes = array<i32: 1, 1>}> ({
    ^bb0(%5: f32, %6: f32):
      "linalg.yield"(%5) : (f32) -> ()
    }) : (memref<4x64xf32>, memref<64x4xf32>) -> ()
    "func.return"(%1, %4) : (memref<4x4x16xf32>, memref<64x4xf32>) -> ()
  }) {memory.initialiser} : () -> ()
}) {memory.laid_out} : () -> ()

