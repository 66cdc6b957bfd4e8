"builtin.module"() ({
  "memref.global"() <{sym_visibility = "private", constant, sym_name = "steps", type = memref<8xf32>, initial_value = dense<[0.000000e+00, 1.000000e+00, 2.000000e+00, 3.000000e+00, 4.000000e+00, 5.000000e+00, 6.000000e+00, 7.000000e+00]> : tensor<8xf32>, alignment = 64 : i64}> : () -> ()
  "func.func"() <{sym_name = "main", function_type = (memref<8xf32>, index, memref<8xf32>) -> ()}> ({
  ^bb0(%x: memref<8xf32>, %n: index, %out: memref<8xf32>):
    %arena = "memory.alloc_storage"() <{static_size = 32 : i64, alignment = 4 : i64, device = -1 : i64, scope = "L1", element_type = i8}> {memory.arena, memory.base = 32768 : i64} : () -> !memory.storage
    %arena_1 = "memory.alloc_storage"() <{static_size = 320 : i64, alignment = 128 : i64, device = -1 : i64, scope = "global", element_type = i8}> {memory.arena} : () -> !memory.storage
    %arena_2 = "memory.alloc_storage"() <{static_size = 32 : i64, alignment = 4 : i64, device = -1 : i64, scope = "L2", element_type = i8}> {memory.arena} : () -> !memory.storage
    %arena_3 = "memory.alloc_storage"() <{static_size = 32 : i64, alignment = 4 : i64, device = 0 : i64, scope = "global", element_type = i8}> {memory.arena} : () -> !memory.storage
    %c0 = "arith.constant"() <{value = 0 : index}> : () -> index
    %c8 = "arith.constant"() <{value = 8 : index}> : () -> index
    %steps = "memref.get_global"() <{name = @steps}> : () -> memref<8xf32>
    %tag = "memory.alloc_tensor"(%arena_1) <{static_offset = 64 : i64, operandSegmentSizes = array<i32: 1, 0, 0>}> {memory.no_reuse} : (!memory.storage) -> memref<1xi32>
    %near = "memory.alloc_tensor"(%arena) <{static_offset = 0 : i64, operandSegmentSizes = array<i32: 1, 0, 0>}> {memory.no_spill} : (!memory.storage) -> memref<8xf32, "L1">
    "memory.kill_object"(%arena) : (!memory.storage) -> ()
    "memref.dma_start"(%x, %c0, %near, %c0, %c8, %tag, %c0) : (memref<8xf32>, index, memref<8xf32, "L1">, index, index, memref<1xi32>, index) -> ()
    "memref.dma_wait"(%tag, %c0, %c8) : (memref<1xi32>, index, index) -> ()
    "memory.kill_object"(%tag) : (memref<1xi32>) -> ()
    %spilled = "memory.alloc_tensor"(%arena_2) <{static_offset = 0 : i64, operandSegmentSizes = array<i32: 1, 0, 0>}> : (!memory.storage) -> memref<8xf32, "L2">
    "memory.kill_object"(%arena_2) : (!memory.storage) -> ()
    "linalg.add"(%near, %steps, %spilled) <{operandSegmentSizes = array<i32: 2, 1>}> ({
    ^bb0(%0: f32, %1: f32, %2: f32):
      %3 = "arith.addf"(%0, %1) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
      "linalg.yield"(%3) : (f32) -> ()
    }) : (memref<8xf32, "L1">, memref<8xf32>, memref<8xf32, "L2">) -> ()
    "memory.kill_object"(%near) : (memref<8xf32, "L1">) -> ()
    %device = "memory.alloc_tensor"(%arena_3) <{static_offset = 0 : i64, operandSegmentSizes = array<i32: 1, 0, 0>}> {memory.device = 0 : i64} : (!memory.storage) -> memref<8xf32>
    "memory.kill_object"(%arena_3) : (!memory.storage) -> ()
    "memref.copy"(%spilled, %device) : (memref<8xf32, "L2">, memref<8xf32>) -> ()
    "memory.kill_object"(%spilled) : (memref<8xf32, "L2">) -> ()
    %strided = "memory.alloc_tensor"(%arena_1) <{static_offset = 0 : i64, operandSegmentSizes = array<i32: 1, 0, 0>}> : (!memory.storage) -> memref<8xf32, strided<[2], offset: 1>>
    "memref.copy"(%device, %strided) : (memref<8xf32>, memref<8xf32, strided<[2], offset: 1>>) -> ()
    "memory.kill_object"(%device) : (memref<8xf32>) -> ()
    %pinned = "memory.alloc_tensor"(%arena_1) <{static_offset = 256 : i64, alignment = 128 : i64, operandSegmentSizes = array<i32: 1, 0, 0>}> : (!memory.storage) -> memref<2x8xf32>
    "memory.kill_object"(%arena_1) : (!memory.storage) -> ()
    "linalg.broadcast"(%strided, %pinned) <{dimensions = array<i64: 0>}> ({
    ^bb0(%4: f32, %5: f32):
      "linalg.yield"(%4) : (f32) -> ()
    }) : (memref<8xf32, strided<[2], offset: 1>>, memref<2x8xf32>) -> ()
    "memory.kill_object"(%strided) : (memref<8xf32, strided<[2], offset: 1>>) -> ()
    %square = "memref.expand_shape"(%out) <{reassociation = [[0 : i64, 1 : i64]], static_output_shape = array<i64: 2, 4>}> : (memref<8xf32>) -> memref<2x4xf32>
    %again = "memref.reinterpret_cast"(%square) <{static_offsets = array<i64: 0>, static_sizes = array<i64: 8>, static_strides = array<i64: 1>, operandSegmentSizes = array<i32: 1, 0, 0, 0>}> : (memref<2x4xf32>) -> memref<8xf32>
    %flat = "memref.collapse_shape"(%pinned) <{reassociation = [[0 : i64, 1 : i64]]}> : (memref<2x8xf32>) -> memref<16xf32>
    "memory.kill_object"(%pinned) : (memref<2x8xf32>) -> ()
    %odd = "memref.subview"(%flat) <{static_offsets = array<i64: 1>, static_sizes = array<i64: 8>, static_strides = array<i64: 2>, operandSegmentSizes = array<i32: 1, 0, 0, 0>}> : (memref<16xf32>) -> memref<8xf32, strided<[2], offset: 1>>
    "memory.kill_object"(%flat) : (memref<16xf32>) -> ()
    %loose = "memref.cast"(%odd) : (memref<8xf32, strided<[2], offset: 1>>) -> memref<?xf32, strided<[?], offset: ?>>
    "memory.kill_object"(%odd) : (memref<8xf32, strided<[2], offset: 1>>) -> ()
    "affine.for"() <{lowerBoundMap = affine_map<() -> (0)>, upperBoundMap = affine_map<() -> (8)>, step = 1 : index, operandSegmentSizes = array<i32: 0, 0, 0>}> ({
    ^bb0(%i: index):
      %value = "affine.load"(%loose, %i) <{map = affine_map<(d0) -> (((d0 * -1) + 7))>}> : (memref<?xf32, strided<[?], offset: ?>>, index) -> f32
      "affine.store"(%value, %again, %i) <{map = affine_map<(d0) -> (d0)>}> : (f32, memref<8xf32>, index) -> ()
      "affine.yield"() : () -> ()
    }) : () -> ()
    "memory.kill_object"(%loose) : (memref<?xf32, strided<[?], offset: ?>>) -> ()
    "func.return"() : () -> ()
  }) : () -> ()
}) : () -> ()

