"builtin.module"() ({
  "func.func"() <{sym_name = "main", function_type = (memref<64xi8, "L1">, memref<64xi8, "L1">) -> ()}> ({
  ^bb0(%in: memref<64xi8, "L1">, %out: memref<64xi8, "L1">):
    %arena = "memref.alloc"() <{alignment = 1 : i64, operandSegmentSizes = array<i32: 0, 0>}> {memory.arena, memory.base = 32768 : i64, memory.device = -1 : i64, memory.scope = "L1"} : () -> memref<64xi8, "L1">
    %0 = "arith.constant"() <{value = 0 : index}> : () -> index
    %a = "memref.view"(%arena, %0) {memory.offset = 0 : i64} : (memref<64xi8, "L1">, index) -> memref<64xi8, "L1">
    "vendor.step"(%in, %a) {memory.borrows} : (memref<64xi8, "L1">, memref<64xi8, "L1">) -> ()
    "vendor.step"(%a, %out) {memory.borrows} : (memref<64xi8, "L1">, memref<64xi8, "L1">) -> ()
    "memref.dealloc"(%arena) : (memref<64xi8, "L1">) -> ()
    "func.return"() : () -> ()
  }) : () -> ()
}) : () -> ()

