"builtin.module"() ({
  "func.func"() <{sym_name = "main", function_type = (memref<8xf32>, index, memref<8xf32>) -> ()}> ({
  ^bb0(%x: memref<8xf32>, %n: index, %out: memref<8xf32>):
    %arena = "memref.alloc"() <{alignment = 64 : i64, operandSegmentSizes = array<i32: 0, 0>}> {memory.arena} : () -> memref<672xi8>
    %0 = "arith.constant"() <{value = 0 : index}> : () -> index
    %1 = "arith.constant"() <{value = -1 : index}> : () -> index
    %2 = "arith.constant"() <{value = 1 : index}> : () -> index
    %c0 = "arith.constant"() <{value = 0 : index}> : () -> index
    %c1 = "arith.constant"() <{value = 1 : index}> : () -> index
    %c8 = "arith.constant"() <{value = 8 : index}> : () -> index
    %3 = "arith.constant"() <{value = 512 : index}> : () -> index
    %first = "memref.view"(%arena, %3) {memory.offset = 512 : i64} : (memref<672xi8>, index) -> memref<8xf32>
    "memref.copy"(%x, %first) : (memref<8xf32>, memref<8xf32>) -> ()
    %4 = "arith.constant"() <{value = 576 : index}> : () -> index
    %next = "memref.view"(%arena, %4) {memory.offset = 576 : i64} : (memref<672xi8>, index) -> memref<8xf32>
    %sum, %slot = "scf.for"(%c0, %n, %c1, %first, %0) ({
    ^bb0(%i: index, %last: memref<8xf32>, %slot_1: index):
      %5 = "arith.cmpi"(%slot_1, %0) <{predicate = 1 : i64}> : (index, index) -> i1
      %6 = "arith.select"(%5, %0, %2) : (i1, index, index) -> index
      %next_1 = "arith.select"(%5, %first, %next) : (i1, memref<8xf32>, memref<8xf32>) -> memref<8xf32>
      "linalg.add"(%last, %x, %next_1) <{operandSegmentSizes = array<i32: 2, 1>}> ({
      ^bb0(%7: f32, %8: f32, %9: f32):
        %10 = "arith.addf"(%7, %8) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
        "linalg.yield"(%10) : (f32) -> ()
      }) : (memref<8xf32>, memref<8xf32>, memref<8xf32>) -> ()
      "scf.yield"(%next_1, %6) : (memref<8xf32>, index) -> ()
    }) : (index, index, index, memref<8xf32>, index) -> (memref<8xf32>, index)
    %many = "arith.cmpi"(%n, %c1) <{predicate = 4 : i64}> : (index, index) -> i1
    %chosen = "scf.if"(%many) ({
      %11 = "arith.constant"() <{value = 640 : index}> : () -> index
      %square = "memref.view"(%arena, %11) {memory.offset = 640 : i64} : (memref<672xi8>, index) -> memref<8xf32>
      "linalg.mul"(%sum, %sum, %square) <{operandSegmentSizes = array<i32: 2, 1>}> ({
      ^bb0(%12: f32, %13: f32, %14: f32):
        %15 = "arith.mulf"(%12, %13) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
        "linalg.yield"(%15) : (f32) -> ()
      }) : (memref<8xf32>, memref<8xf32>, memref<8xf32>) -> ()
      "scf.yield"(%square) : (memref<8xf32>) -> ()
    }, {
      "scf.yield"(%sum) : (memref<8xf32>) -> ()
    }) : (i1) -> memref<8xf32>
    %16 = "arith.constant"() <{value = 0 : index}> : () -> index
    %cell = "memref.view"(%arena, %16) {memory.offset = 0 : i64} : (memref<672xi8>, index) -> memref<512xi8>
    "scf.parallel"(%c0, %c8, %c1) <{operandSegmentSizes = array<i32: 1, 1, 1, 0>}> ({
    ^bb0(%i_1: index):
      %17 = "arith.constant"() <{value = 64 : index}> : () -> index
      %18 = "arith.muli"(%i_1, %17) <{overflowFlags = #arith.overflow<none>}> : (index, index) -> index
      %a = "memref.load"(%chosen, %i_1) : (memref<8xf32>, index) -> f32
      %cell_1 = "memref.view"(%cell, %18) : (memref<512xi8>, index) -> memref<f32>
      "memref.store"(%a, %cell_1) : (f32, memref<f32>) -> ()
      %b = "memref.load"(%cell_1) : (memref<f32>) -> f32
      "memref.store"(%b, %out, %i_1) : (f32, memref<8xf32>, index) -> ()
      "scf.reduce"() : () -> ()
    }) : (index, index, index) -> ()
    "cf.cond_br"(%many) [^more, ^bb1] <{operandSegmentSizes = array<i32: 1, 0, 0>}> : (i1) -> ()
  ^bb1:
    "memref.dealloc"(%arena) : (memref<672xi8>) -> ()
    "cf.br"() [^end] : () -> ()
  ^more:
    %19 = "arith.constant"() <{value = 0 : index}> : () -> index
    %copy = "memref.view"(%arena, %19) {memory.offset = 0 : i64} : (memref<672xi8>, index) -> memref<8xf32>
    "memref.copy"(%out, %copy) : (memref<8xf32>, memref<8xf32>) -> ()
    "linalg.sub"(%copy, %x, %out) <{operandSegmentSizes = array<i32: 2, 1>}> ({
    ^bb0(%20: f32, %21: f32, %22: f32):
      %23 = "arith.subf"(%20, %21) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
      "linalg.yield"(%23) : (f32) -> ()
    }) : (memref<8xf32>, memref<8xf32>, memref<8xf32>) -> ()
    "memref.dealloc"(%arena) : (memref<672xi8>) -> ()
    "cf.br"() [^end] : () -> ()
  ^end:
    "func.return"() : () -> ()
  }) : () -> ()
}) : () -> ()

