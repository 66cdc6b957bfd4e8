"builtin.module"() ({
  "memref.global"() <{sym_visibility = "private", constant, sym_name = "steps", type = memref<8xf32>, initial_value = dense<[0.000000e+00, 1.000000e+00, 2.000000e+00, 3.000000e+00, 4.000000e+00, 5.000000e+00, 6.000000e+00, 7.000000e+00]> : tensor<8xf32>, alignment = 64 : i64}> : () -> ()
  "func.func"() <{sym_name = "main", function_type = (memref<8xf32>, index, memref<8xf32>) -> ()}> ({
  ^bb0(%x: memref<8xf32>, %n: index, %out: memref<8xf32>):
    %arena = "memref.alloc"() <{alignment = 4 : i64, operandSegmentSizes = array<i32: 0, 0>}> {memory.arena, memory.base = 32768 : i64, memory.device = -1 : i64, memory.scope = "L1"} : () -> memref<32xi8, "L1">
    %arena_1 = "memref.alloc"() <{alignment = 128 : i64, operandSegmentSizes = array<i32: 0, 0>}> {memory.arena} : () -> memref<320xi8>
    %arena_2 = "memref.alloc"() <{alignment = 4 : i64, operandSegmentSizes = array<i32: 0, 0>}> {memory.arena, memory.device = -1 : i64, memory.scope = "L2"} : () -> memref<32xi8, "L2">
    %arena_3 = "memref.alloc"() <{alignment = 4 : i64, operandSegmentSizes = array<i32: 0, 0>}> {memory.arena, memory.device = 0 : i64, memory.scope = "global"} : () -> memref<32xi8>
    %c0 = "arith.constant"() <{value = 0 : index}> : () -> index
    %c8 = "arith.constant"() <{value = 8 : index}> : () -> index
    %steps = "memref.get_global"() <{name = @steps}> : () -> memref<8xf32>
    %0 = "arith.constant"() <{value = 64 : index}> : () -> index
    %tag = "memref.view"(%arena_1, %0) {memory.offset = 64 : i64} : (memref<320xi8>, index) -> memref<1xi32>
    %1 = "arith.constant"() <{value = 0 : index}> : () -> index
    %near = "memref.view"(%arena, %1) {memory.offset = 0 : i64} : (memref<32xi8, "L1">, index) -> memref<8xf32, "L1">
    "memref.dma_start"(%x, %c0, %near, %c0, %c8, %tag, %c0) : (memref<8xf32>, index, memref<8xf32, "L1">, index, index, memref<1xi32>, index) -> ()
    "memref.dma_wait"(%tag, %c0, %c8) : (memref<1xi32>, index, index) -> ()
    %2 = "arith.constant"() <{value = 0 : index}> : () -> index
    %spilled = "memref.view"(%arena_2, %2) {memory.offset = 0 : i64} : (memref<32xi8, "L2">, index) -> memref<8xf32, "L2">
    "linalg.add"(%near, %steps, %spilled) <{operandSegmentSizes = array<i32: 2, 1>}> ({
    ^bb0(%3: f32, %4: f32, %5: f32):
      %6 = "arith.addf"(%3, %4) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
      "linalg.yield"(%6) : (f32) -> ()
    }) : (memref<8xf32, "L1">, memref<8xf32>, memref<8xf32, "L2">) -> ()
    "memref.dealloc"(%arena) : (memref<32xi8, "L1">) -> ()
    %7 = "arith.constant"() <{value = 0 : index}> : () -> index
    %device = "memref.view"(%arena_3, %7) {memory.offset = 0 : i64} : (memref<32xi8>, index) -> memref<8xf32>
    "memref.copy"(%spilled, %device) : (memref<8xf32, "L2">, memref<8xf32>) -> ()
    "memref.dealloc"(%arena_2) : (memref<32xi8, "L2">) -> ()
    %8 = "arith.constant"() <{value = 0 : index}> : () -> index
    %9 = "memref.view"(%arena_1, %8) {memory.offset = 0 : i64} : (memref<320xi8>, index) -> memref<16xf32>
    %strided = "memref.reinterpret_cast"(%9) <{static_offsets = array<i64: 1>, static_sizes = array<i64: 8>, static_strides = array<i64: 2>, operandSegmentSizes = array<i32: 1, 0, 0, 0>}> : (memref<16xf32>) -> memref<8xf32, strided<[2], offset: 1>>
    "memref.copy"(%device, %strided) : (memref<8xf32>, memref<8xf32, strided<[2], offset: 1>>) -> ()
    "memref.dealloc"(%arena_3) : (memref<32xi8>) -> ()
    %10 = "arith.constant"() <{value = 256 : index}> : () -> index
    %pinned = "memref.view"(%arena_1, %10) {memory.offset = 256 : i64} : (memref<320xi8>, index) -> memref<2x8xf32>
    "linalg.broadcast"(%strided, %pinned) <{dimensions = array<i64: 0>}> ({
    ^bb0(%11: f32, %12: f32):
      "linalg.yield"(%11) : (f32) -> ()
    }) : (memref<8xf32, strided<[2], offset: 1>>, memref<2x8xf32>) -> ()
    %square = "memref.expand_shape"(%out) <{reassociation = [[0 : i64, 1 : i64]], static_output_shape = array<i64: 2, 4>}> : (memref<8xf32>) -> memref<2x4xf32>
    %again = "memref.reinterpret_cast"(%square) <{static_offsets = array<i64: 0>, static_sizes = array<i64: 8>, static_strides = array<i64: 1>, operandSegmentSizes = array<i32: 1, 0, 0, 0>}> : (memref<2x4xf32>) -> memref<8xf32>
    %flat = "memref.collapse_shape"(%pinned) <{reassociation = [[0 : i64, 1 : i64]]}> : (memref<2x8xf32>) -> memref<16xf32>
    %odd = "memref.subview"(%flat) <{static_offsets = array<i64: 1>, static_sizes = array<i64: 8>, static_strides = array<i64: 2>, operandSegmentSizes = array<i32: 1, 0, 0, 0>}> : (memref<16xf32>) -> memref<8xf32, strided<[2], offset: 1>>
    %loose = "memref.cast"(%odd) : (memref<8xf32, strided<[2], offset: 1>>) -> memref<?xf32, strided<[?], offset: ?>>
    "affine.for"() <{lowerBoundMap = affine_map<() -> (0)>, upperBoundMap = affine_map<() -> (8)>, step = 1 : index, operandSegmentSizes = array<i32: 0, 0, 0>}> ({
    ^bb0(%i: index):
      %value = "affine.load"(%loose, %i) <{map = affine_map<(d0) -> (((d0 * -1) + 7))>}> : (memref<?xf32, strided<[?], offset: ?>>, index) -> f32
      "affine.store"(%value, %again, %i) <{map = affine_map<(d0) -> (d0)>}> : (f32, memref<8xf32>, index) -> ()
      "affine.yield"() : () -> ()
    }) : () -> ()
    "memref.dealloc"(%arena_1) : (memref<320xi8>) -> ()
    "func.return"() : () -> ()
  }) : () -> ()
}) : () -> ()

