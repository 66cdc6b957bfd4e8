"builtin.module"() ({
  "func.func"() <{sym_name = "keep", function_type = (memref<1xf32>) -> (), sym_visibility = "private", arg_attrs = [{memory.captures}]}> ({
  }) : () -> ()
  "func.func"() <{sym_name = "double", function_type = (memref<?xf32>, !memory.storage, index) -> (), sym_visibility = "private", arg_attrs = [{}, {memory.arena}, {}]}> ({
  ^bb0(%x: memref<?xf32>, %arena: !memory.storage, %start: index):
    %0 = "arith.constant"() <{value = 0 : index}> : () -> index
    %1 = "memref.dim"(%x, %0) : (memref<?xf32>, index) -> index
    %2 = "arith.constant"() <{value = 15 : index}> : () -> index
    %3 = "arith.addi"(%1, %2) <{overflowFlags = #arith.overflow<none>}> : (index, index) -> index
    %4 = "arith.constant"() <{value = 16 : index}> : () -> index
    %5 = "arith.floordivsi"(%3, %4) : (index, index) -> index
    %6 = "arith.constant"() <{value = 64 : index}> : () -> index
    %7 = "arith.muli"(%5, %6) <{overflowFlags = #arith.overflow<none>}> {memory.frame_size} : (index, index) -> index
    %c0 = "arith.constant"() <{value = 0 : index}> : () -> index
    %size = "memref.dim"(%x, %c0) : (memref<?xf32>, index) -> index
    %t = "memory.alloc_tensor"(%arena, %start, %size) <{operandSegmentSizes = array<i32: 1, 1, 1>}> : (!memory.storage, index, index) -> memref<?xf32>
    "memref.copy"(%x, %t) : (memref<?xf32>, memref<?xf32>) -> ()
    "linalg.add"(%t, %t, %x) <{operandSegmentSizes = array<i32: 2, 1>}> ({
    ^bb0(%8: f32, %9: f32, %10: f32):
      %11 = "arith.addf"(%8, %9) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
      "linalg.yield"(%11) : (f32) -> ()
    }) : (memref<?xf32>, memref<?xf32>, memref<?xf32>) -> ()
    "memory.kill_object"(%t) : (memref<?xf32>) -> ()
    "func.return"() : () -> ()
  }) : () -> ()
  "func.func"() <{sym_name = "square", function_type = (memref<?xf32>, !memory.storage, index) -> (), sym_visibility = "private", arg_attrs = [{memory.max_shape = array<i64: 16>}, {memory.arena}, {}]}> ({
  ^bb0(%x: memref<?xf32>, %arena: !memory.storage, %start: index):
    %c0 = "arith.constant"() <{value = 0 : index}> : () -> index
    %size = "memref.dim"(%x, %c0) : (memref<?xf32>, index) -> index
    %t = "memory.alloc_tensor"(%arena, %start, %size) <{operandSegmentSizes = array<i32: 1, 1, 1>}> : (!memory.storage, index, index) -> memref<?xf32>
    "memref.copy"(%x, %t) : (memref<?xf32>, memref<?xf32>) -> ()
    "linalg.mul"(%t, %t, %x) <{operandSegmentSizes = array<i32: 2, 1>}> ({
    ^bb0(%0: f32, %1: f32, %2: f32):
      %3 = "arith.mulf"(%0, %1) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
      "linalg.yield"(%3) : (f32) -> ()
    }) : (memref<?xf32>, memref<?xf32>, memref<?xf32>) -> ()
    "memory.kill_object"(%t) : (memref<?xf32>) -> ()
    "func.return"() : () -> ()
  }) : () -> ()
  "func.func"() <{sym_name = "count", function_type = (index) -> f32, sym_visibility = "private"}> ({
  ^bb0(%n: index):
    %c0 = "arith.constant"() <{value = 0 : index}> : () -> index
    %c1 = "arith.constant"() <{value = 1 : index}> : () -> index
    %one = "arith.constant"() <{value = 1.000000e+00 : f32}> : () -> f32
    %storage = "memory.alloc_storage"() <{static_size = 4 : i64, alignment = 64 : i64, device = -1 : i64, scope = "global", element_type = f32}> : () -> !memory.storage
    %t = "memory.alloc_tensor"(%storage) <{static_offset = 0 : i64, operandSegmentSizes = array<i32: 1, 0, 0>}> {memory.unplanned = "its function is recursive"} : (!memory.storage) -> memref<f32>
    "memory.kill_object"(%storage) : (!memory.storage) -> ()
    "memref.store"(%one, %t) : (f32, memref<f32>) -> ()
    %more = "arith.cmpi"(%n, %c0) <{predicate = 4 : i64}> : (index, index) -> i1
    "scf.if"(%more) ({
      %less = "arith.subi"(%n, %c1) <{overflowFlags = #arith.overflow<none>}> : (index, index) -> index
      %rest = "func.call"(%less) <{callee = @count}> : (index) -> f32
      %sum = "arith.addf"(%rest, %one) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
      "memref.store"(%sum, %t) : (f32, memref<f32>) -> ()
      "scf.yield"() : () -> ()
    }, {
    }) : (i1) -> ()
    %total = "memref.load"(%t) : (memref<f32>) -> f32
    "memory.kill_object"(%t) : (memref<f32>) -> ()
    "func.return"(%total) : (f32) -> ()
  }) : () -> ()
  "func.func"() <{sym_name = "main", function_type = (memref<?xf32>, index, memref<?xf32>) -> (), arg_attrs = [{}, {memory.range = array<i64: 0, 9>}, {}]}> ({
  ^bb0(%x: memref<?xf32>, %n: index, %out: memref<?xf32>):
    %0 = "arith.constant"() <{value = 0 : index}> : () -> index
    %1 = "memref.dim"(%out, %0) : (memref<?xf32>, index) -> index
    %2 = "arith.constant"() <{value = 15 : index}> : () -> index
    %3 = "arith.addi"(%1, %2) <{overflowFlags = #arith.overflow<none>}> : (index, index) -> index
    %4 = "arith.constant"() <{value = 16 : index}> : () -> index
    %5 = "arith.floordivsi"(%3, %4) : (index, index) -> index
    %6 = "arith.constant"() <{value = 64 : index}> : () -> index
    %7 = "arith.muli"(%5, %6) <{overflowFlags = #arith.overflow<none>}> : (index, index) -> index
    %8 = "arith.constant"() <{value = 128 : index}> : () -> index
    %9 = "arith.addi"(%7, %8) <{overflowFlags = #arith.overflow<none>}> : (index, index) -> index
    %arena = "memory.alloc_storage"(%9) <{alignment = 64 : i64, device = -1 : i64, scope = "global", element_type = i8}> {memory.arena} : (index) -> !memory.storage
    %count = "func.call"(%n) <{callee = @count}> : (index) -> f32
    %kept = "memory.alloc_tensor"(%arena) <{static_offset = 64 : i64, operandSegmentSizes = array<i32: 1, 0, 0>}> : (!memory.storage) -> memref<1xf32>
    "linalg.fill"(%count, %kept) <{operandSegmentSizes = array<i32: 1, 1>}> ({
    ^bb0(%10: f32, %11: f32):
      "linalg.yield"(%10) : (f32) -> ()
    }) : (f32, memref<1xf32>) -> ()
    "func.call"(%kept) <{callee = @keep}> : (memref<1xf32>) -> ()
    "linalg.fill"(%count, %out) <{operandSegmentSizes = array<i32: 1, 1>}> ({
    ^bb0(%12: f32, %13: f32):
      "linalg.yield"(%12) : (f32) -> ()
    }) : (f32, memref<?xf32>) -> ()
    "linalg.add"(%x, %out, %out) <{operandSegmentSizes = array<i32: 2, 1>}> ({
    ^bb0(%14: f32, %15: f32, %16: f32):
      %17 = "arith.addf"(%14, %15) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
      "linalg.yield"(%17) : (f32) -> ()
    }) : (memref<?xf32>, memref<?xf32>, memref<?xf32>) -> ()
    %18 = "arith.constant"() <{value = 0 : index}> : () -> index
    %19 = "memref.dim"(%out, %18) : (memref<?xf32>, index) -> index
    %20 = "arith.constant"() <{value = 15 : index}> : () -> index
    %21 = "arith.addi"(%19, %20) <{overflowFlags = #arith.overflow<none>}> : (index, index) -> index
    %22 = "arith.constant"() <{value = 16 : index}> : () -> index
    %23 = "arith.floordivsi"(%21, %22) : (index, index) -> index
    %24 = "arith.constant"() <{value = 64 : index}> : () -> index
    %25 = "arith.muli"(%23, %24) <{overflowFlags = #arith.overflow<none>}> : (index, index) -> index
    "func.call"(%out, %arena, %8) <{callee = @double}> {memory.frames = array<i64: -1>} : (memref<?xf32>, !memory.storage, index) -> ()
    %26 = "arith.constant"() <{value = 0 : index}> : () -> index
    %27 = "memref.dim"(%out, %26) : (memref<?xf32>, index) -> index
    %28 = "arith.constant"() <{value = 16 : index}> : () -> index
    %29 = "arith.cmpi"(%27, %28) <{predicate = 3 : i64}> : (index, index) -> i1
    "cf.assert"(%29) <{msg = "expected dimension 0 of argument 0 of @square to be at most 16"}> : (i1) -> ()
    "func.call"(%out, %arena, %0) <{callee = @square}> {memory.bounds_checked, memory.frames = array<i64: 64>} : (memref<?xf32>, !memory.storage, index) -> ()
    "memory.kill_object"(%arena) : (!memory.storage) -> ()
    "memory.kill_object"(%kept) : (memref<1xf32>) -> ()
    "func.return"() : () -> ()
  }) : () -> ()
}) : () -> ()

