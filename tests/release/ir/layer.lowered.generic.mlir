"builtin.module"() ({
  "func.func"() <{sym_name = "main", function_type = (memref<?x4xf32>, memref<4x64xf32>, memref<?x4xf32>) -> (), arg_attrs = [{memory.max_shape = array<i64: 4096, 4>, memory.min_shape = array<i64: 1, 4>}, {memory.param}, {memory.result = 0 : i64}]}> ({
  ^bb0(%x: memref<?x4xf32>, %w: memref<4x64xf32>, %result: memref<?x4xf32>):
    %arena = "memref.alloc"() <{alignment = 64 : i64, operandSegmentSizes = array<i32: 0, 0>}> {memory.arena} : () -> memref<24576xi8>
    %0, %1, %owner, %owner_1 = "func.call"(%w) <{callee = @main_initialiser}> : (memref<4x64xf32>) -> (memref<4x4x16xf32>, memref<64x4xf32>, memref<?xi8>, memref<?xi8>)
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
      %19 = "arith.constant"() <{value = 0 : index}> : () -> index
      %20 = "memref.view"(%arena, %19) {memory.offset = 0 : i64} : (memref<24576xi8>, index) -> memref<96x64xf32>
      %21 = "memref.subview"(%20, %17) <{static_offsets = array<i64: 0, 0>, static_sizes = array<i64: -9223372036854775808, 64>, static_strides = array<i64: 1, 1>, operandSegmentSizes = array<i32: 1, 0, 1, 0>}> : (memref<96x64xf32>, index) -> memref<?x64xf32, strided<[64, 1]>>
      "linalg.fill"(%18, %21) <{operandSegmentSizes = array<i32: 1, 1>}> ({
      ^bb0(%22: f32, %23: f32):
        "linalg.yield"(%22) : (f32) -> ()
      }) : (f32, memref<?x64xf32, strided<[64, 1]>>) -> ()
      %24 = "memref.subview"(%x, %12, %17) <{static_offsets = array<i64: -9223372036854775808, 0>, static_sizes = array<i64: -9223372036854775808, 4>, static_strides = array<i64: 1, 1>, operandSegmentSizes = array<i32: 1, 1, 1, 0>}> : (memref<?x4xf32>, index, index) -> memref<?x4xf32, strided<[4, 1], offset: ?>>
      "linalg.generic"(%24, %0, %21) <{indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d2)>, affine_map<(d0, d1, d2) -> ((d1 floordiv 16), d2, (d1 mod 16))>, affine_map<(d0, d1, d2) -> (d0, d1)>], iterator_types = [#linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>, #linalg.iterator_type<reduction>], operandSegmentSizes = array<i32: 2, 1>}> ({
      ^bb0(%25: f32, %26: f32, %27: f32):
        %28 = "arith.mulf"(%25, %26) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
        %29 = "arith.addf"(%27, %28) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
        "linalg.yield"(%29) : (f32) -> ()
      }) : (memref<?x4xf32, strided<[4, 1], offset: ?>>, memref<4x4x16xf32>, memref<?x64xf32, strided<[64, 1]>>) -> ()
      "linalg.generic"(%21) <{indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>], iterator_types = [#linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>], operandSegmentSizes = array<i32: 0, 1>}> ({
      ^bb0(%30: f32):
        %31 = "math.tanh"(%30) <{fastmath = #arith.fastmath<none>}> : (f32) -> f32
        "linalg.yield"(%31) : (f32) -> ()
      }) : (memref<?x64xf32, strided<[64, 1]>>) -> ()
      %32 = "memref.subview"(%6, %12, %17) <{static_offsets = array<i64: -9223372036854775808, 0>, static_sizes = array<i64: -9223372036854775808, 4>, static_strides = array<i64: 1, 1>, operandSegmentSizes = array<i32: 1, 1, 1, 0>}> : (memref<?x4xf32>, index, index) -> memref<?x4xf32, strided<[4, 1], offset: ?>>
      %33 = "arith.constant"() <{value = 0.000000e+00 : f32}> : () -> f32
      "linalg.fill"(%33, %32) <{operandSegmentSizes = array<i32: 1, 1>}> ({
      ^bb0(%34: f32, %35: f32):
        "linalg.yield"(%34) : (f32) -> ()
      }) : (f32, memref<?x4xf32, strided<[4, 1], offset: ?>>) -> ()
      %36 = "memref.subview"(%20, %17) <{static_offsets = array<i64: 0, 0>, static_sizes = array<i64: -9223372036854775808, 64>, static_strides = array<i64: 1, 1>, operandSegmentSizes = array<i32: 1, 0, 1, 0>}> : (memref<96x64xf32>, index) -> memref<?x64xf32, strided<[64, 1]>>
      "linalg.generic"(%36, %1, %32) <{indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d2)>, affine_map<(d0, d1, d2) -> (d2, d1)>, affine_map<(d0, d1, d2) -> (d0, d1)>], iterator_types = [#linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>, #linalg.iterator_type<reduction>], operandSegmentSizes = array<i32: 2, 1>}> ({
      ^bb0(%37: f32, %38: f32, %39: f32):
        %40 = "arith.mulf"(%37, %38) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
        %41 = "arith.addf"(%39, %40) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
        "linalg.yield"(%41) : (f32) -> ()
      }) : (memref<?x64xf32, strided<[64, 1]>>, memref<64x4xf32>, memref<?x4xf32, strided<[4, 1], offset: ?>>) -> ()
      "scf.yield"() : () -> ()
    }) : (index, index, index) -> ()
    "memref.dealloc"(%arena) : (memref<24576xi8>) -> ()
    %42 = "arith.constant"() <{value = -1 : i64}> : () -> i64
    "func.call"(%owner, %42) <{callee = @add_references}> : (memref<?xi8>, i64) -> ()
    %43 = "arith.constant"() <{value = -1 : i64}> : () -> i64
    "func.call"(%owner_1, %43) <{callee = @add_references}> : (memref<?xi8>, i64) -> ()
    "func.return"() : () -> ()
  }) {memory.streamed, memory.result_shapes = @main_result_shapes} : () -> ()
  "func.func"() <{sym_name = "main_result_shapes", function_type = (memref<?x4xf32>, memref<4x64xf32>) -> index, sym_visibility = "private"}> ({
  ^bb0(%0: memref<?x4xf32>, %1: memref<4x64xf32>):
    %2 = "arith.constant"() <{value = 0 : index}> : () -> index
    %3 = "memref.dim"(%0, %2) : (memref<?x4xf32>, index) -> index
    "func.return"(%3) : (index) -> ()
  }) : () -> ()
  "func.func"() <{sym_name = "main_initialiser", function_type = (memref<4x64xf32>) -> (memref<4x4x16xf32>, memref<64x4xf32>, memref<?xi8>, memref<?xi8>), sym_visibility = "private"}> ({
  ^bb0(%0: memref<4x64xf32>):
    %1 = "arith.constant"() <{value = 1024 : index}> : () -> index
    %2 = "arith.constant"() <{value = 64 : index}> : () -> index
    %3 = "arith.addi"(%1, %2) <{overflowFlags = #arith.overflow<none>}> : (index, index) -> index
    %owner = "memref.alloc"(%3) <{alignment = 64 : i64, operandSegmentSizes = array<i32: 1, 0>}> : (index) -> memref<?xi8>
    %4 = "arith.constant"() <{value = 1 : i64}> : () -> i64
    %5 = "arith.constant"() <{value = 0 : index}> : () -> index
    %6 = "memref.view"(%owner, %5) : (memref<?xi8>, index) -> memref<i64>
    "memref.store"(%4, %6) : (i64, memref<i64>) -> ()
    %7 = "arith.constant"() <{value = 64 : index}> : () -> index
    %storage = "memref.view"(%owner, %7, %1) : (memref<?xi8>, index, index) -> memref<?xi8>
    %8 = "arith.constant"() <{value = 0 : index}> : () -> index
    %9 = "memref.view"(%storage, %8) {memory.offset = 0 : i64} : (memref<?xi8>, index) -> memref<4x4x16xf32>
    "linalg.generic"(%0, %9) <{indexing_maps = [affine_map<(d0, d1, d2) -> (d1, ((d0 * 16) + d2))>, affine_map<(d0, d1, d2) -> (d0, d1, d2)>], iterator_types = [#linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>], operandSegmentSizes = array<i32: 1, 1>}> ({
    ^bb0(%10: f32, %11: f32):
      "linalg.yield"(%10) : (f32) -> ()
    }) : (memref<4x64xf32>, memref<4x4x16xf32>) -> ()
    %12 = "arith.constant"() <{value = 1024 : index}> : () -> index
    %13 = "arith.constant"() <{value = 64 : index}> : () -> index
    %14 = "arith.addi"(%12, %13) <{overflowFlags = #arith.overflow<none>}> : (index, index) -> index
    %owner_1 = "memref.alloc"(%14) <{alignment = 64 : i64, operandSegmentSizes = array<i32: 1, 0>}> : (index) -> memref<?xi8>
    %15 = "arith.constant"() <{value = 1 : i64}> : () -> i64
    %16 = "arith.constant"() <{value = 0 : index}> : () -> index
    %17 = "memref.view"(%owner_1, %16) : (memref<?xi8>, index) -> memref<i64>
    "memref.store"(%15, %17) : (i64, memref<i64>) -> ()
    %18 = "arith.constant"() <{value = 64 : index}> : () -> index
    %storage_1 = "memref.view"(%owner_1, %18, %12) : (memref<?xi8>, index, index) -> memref<?xi8>
    %19 = "arith.constant"() <{value = 0 : index}> : () -> index
    %20 = "memref.view"(%storage_1, %19) {memory.offset = 0 : i64} : (memref<?xi8>, index) -> memref<64x4xf32>
    "linalg.generic"(%0, %20) <{indexing_maps = [affine_map<(d0, d1) -> (d1, d0)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = [#linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>], operandSegmentSizes = array<i32: 1, 1>}> ({
    ^bb0(%21: f32, %22: f32):
      "linalg.yield"(%21) : (f32) -> ()
    }) : (memref<4x64xf32>, memref<64x4xf32>) -> ()
    "func.return"(%9, %20, %owner, %owner_1) : (memref<4x4x16xf32>, memref<64x4xf32>, memref<?xi8>, memref<?xi8>) -> ()
  }) {memory.initialiser} : () -> ()
  "func.func"() <{sym_name = "add_references", function_type = (memref<?xi8>, i64) -> (), sym_visibility = "private"}> ({
  ^bb0(%owner: memref<?xi8>, %change: i64):
    %0 = "arith.constant"() <{value = 0 : index}> : () -> index
    %1 = "memref.dim"(%owner, %0) : (memref<?xi8>, index) -> index
    %2 = "arith.cmpi"(%1, %0) <{predicate = 1 : i64}> : (index, index) -> i1
    "scf.if"(%2) ({
      %3 = "arith.constant"() <{value = 0 : index}> : () -> index
      %4 = "memref.view"(%owner, %3) : (memref<?xi8>, index) -> memref<i64>
      %5 = "memref.atomic_rmw"(%change, %4) <{kind = 1 : i64}> : (i64, memref<i64>) -> i64
      %6 = "arith.addi"(%5, %change) <{overflowFlags = #arith.overflow<none>}> : (i64, i64) -> i64
      %7 = "arith.constant"() <{value = 0 : i64}> : () -> i64
      %8 = "arith.cmpi"(%6, %7) <{predicate = 0 : i64}> : (i64, i64) -> i1
      "scf.if"(%8) ({
        "memref.dealloc"(%owner) : (memref<?xi8>) -> ()
        "scf.yield"() : () -> ()
      }, {
      }) : (i1) -> ()
      "scf.yield"() : () -> ()
    }, {
    }) : (i1) -> ()
    "func.return"() : () -> ()
  }) : () -> ()
}) {memory.laid_out} : () -> ()

