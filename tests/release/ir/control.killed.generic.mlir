"builtin.module"() ({
  "func.func"() <{sym_name = "main", function_type = (memref<8xf32>, index, memref<8xf32>) -> ()}> ({
  ^bb0(%x: memref<8xf32>, %n: index, %out: memref<8xf32>):
    %arena = "memory.alloc_storage"() <{static_size = 672 : i64, alignment = 64 : i64, device = -1 : i64, scope = "global", element_type = i8}> {memory.arena} : () -> !memory.storage
    %0 = "arith.constant"() <{value = 0 : index}> : () -> index
    %1 = "arith.constant"() <{value = -1 : index}> : () -> index
    %2 = "arith.constant"() <{value = 1 : index}> : () -> index
    %c0 = "arith.constant"() <{value = 0 : index}> : () -> index
    %c1 = "arith.constant"() <{value = 1 : index}> : () -> index
    %c8 = "arith.constant"() <{value = 8 : index}> : () -> index
    %first = "memory.alloc_tensor"(%arena) <{static_offset = 512 : i64, operandSegmentSizes = array<i32: 1, 0, 0>}> : (!memory.storage) -> memref<8xf32>
    "memref.copy"(%x, %first) : (memref<8xf32>, memref<8xf32>) -> ()
    %next = "memory.alloc_tensor"(%arena) <{static_offset = 576 : i64, operandSegmentSizes = array<i32: 1, 0, 0>}> : (!memory.storage) -> memref<8xf32>
    %sum, %slot = "scf.for"(%c0, %n, %c1, %first, %0) ({
    ^bb0(%i: index, %last: memref<8xf32>, %slot_1: index):
      %3 = "arith.cmpi"(%slot_1, %0) <{predicate = 1 : i64}> : (index, index) -> i1
      %4 = "arith.select"(%3, %0, %2) : (i1, index, index) -> index
      %next_1 = "arith.select"(%3, %first, %next) : (i1, memref<8xf32>, memref<8xf32>) -> memref<8xf32>
      "linalg.add"(%last, %x, %next_1) <{operandSegmentSizes = array<i32: 2, 1>}> ({
      ^bb0(%5: f32, %6: f32, %7: f32):
        %8 = "arith.addf"(%5, %6) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
        "linalg.yield"(%8) : (f32) -> ()
      }) : (memref<8xf32>, memref<8xf32>, memref<8xf32>) -> ()
      "memory.kill_object"(%last) : (memref<8xf32>) -> ()
      "scf.yield"(%next_1, %4) : (memref<8xf32>, index) -> ()
    }) : (index, index, index, memref<8xf32>, index) -> (memref<8xf32>, index)
    "memory.kill_object"(%first) : (memref<8xf32>) -> ()
    "memory.kill_object"(%next) : (memref<8xf32>) -> ()
    %many = "arith.cmpi"(%n, %c1) <{predicate = 4 : i64}> : (index, index) -> i1
    %chosen = "scf.if"(%many) ({
      %square = "memory.alloc_tensor"(%arena) <{static_offset = 640 : i64, operandSegmentSizes = array<i32: 1, 0, 0>}> : (!memory.storage) -> memref<8xf32>
      "linalg.mul"(%sum, %sum, %square) <{operandSegmentSizes = array<i32: 2, 1>}> ({
      ^bb0(%9: f32, %10: f32, %11: f32):
        %12 = "arith.mulf"(%9, %10) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
        "linalg.yield"(%12) : (f32) -> ()
      }) : (memref<8xf32>, memref<8xf32>, memref<8xf32>) -> ()
      "scf.yield"(%square) : (memref<8xf32>) -> ()
    }, {
      "scf.yield"(%sum) : (memref<8xf32>) -> ()
    }) : (i1) -> memref<8xf32>
    "memory.kill_object"(%sum) : (memref<8xf32>) -> ()
    %cell = "memory.alloc_tensor"(%arena) <{static_offset = 0 : i64, alignment = 64 : i64, operandSegmentSizes = array<i32: 1, 0, 0>}> : (!memory.storage) -> memref<512xi8>
    "scf.parallel"(%c0, %c8, %c1) <{operandSegmentSizes = array<i32: 1, 1, 1, 0>}> ({
    ^bb0(%i_1: index):
      %13 = "arith.constant"() <{value = 64 : index}> : () -> index
      %14 = "arith.muli"(%i_1, %13) <{overflowFlags = #arith.overflow<none>}> : (index, index) -> index
      %a = "memref.load"(%chosen, %i_1) : (memref<8xf32>, index) -> f32
      %cell_1 = "memref.view"(%cell, %14) : (memref<512xi8>, index) -> memref<f32>
      "memref.store"(%a, %cell_1) : (f32, memref<f32>) -> ()
      %b = "memref.load"(%cell_1) : (memref<f32>) -> f32
      "memory.kill_object"(%cell_1) : (memref<f32>) -> ()
      "memref.store"(%b, %out, %i_1) : (f32, memref<8xf32>, index) -> ()
      "scf.reduce"() : () -> ()
    }) : (index, index, index) -> ()
    "memory.kill_object"(%chosen) : (memref<8xf32>) -> ()
    "memory.kill_object"(%cell) : (memref<512xi8>) -> ()
    "cf.cond_br"(%many) [^more, ^bb1] <{operandSegmentSizes = array<i32: 1, 0, 0>}> : (i1) -> ()
  ^bb1:
    "memory.kill_object"(%arena) : (!memory.storage) -> ()
    "cf.br"() [^end] : () -> ()
  ^more:
    %copy = "memory.alloc_tensor"(%arena) <{static_offset = 0 : i64, operandSegmentSizes = array<i32: 1, 0, 0>}> : (!memory.storage) -> memref<8xf32>
    "memory.kill_object"(%arena) : (!memory.storage) -> ()
    "memref.copy"(%out, %copy) : (memref<8xf32>, memref<8xf32>) -> ()
    "linalg.sub"(%copy, %x, %out) <{operandSegmentSizes = array<i32: 2, 1>}> ({
    ^bb0(%15: f32, %16: f32, %17: f32):
      %18 = "arith.subf"(%15, %16) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
      "linalg.yield"(%18) : (f32) -> ()
    }) : (memref<8xf32>, memref<8xf32>, memref<8xf32>) -> ()
    "memory.kill_object"(%copy) : (memref<8xf32>) -> ()
    "cf.br"() [^end] : () -> ()
  ^end:
    "func.return"() : () -> ()
  }) : () -> ()
}) : () -> ()

