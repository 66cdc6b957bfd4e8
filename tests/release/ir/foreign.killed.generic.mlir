"builtin.module"() ({
  "func.func"() <{sym_name = "main", function_type = (memref<64xi8, "L1">, memref<64xi8, "L1">) -> ()}> ({
  ^bb0(%in: memref<64xi8, "L1">, %out: memref<64xi8, "L1">):
    %arena = "memory.alloc_storage"() <{static_size = 64 : i64, alignment = 1 : i64, device = -1 : i64, scope = "L1", element_type = i8}> {memory.arena, memory.base = 32768 : i64} : () -> !memory.storage
    %a = "memory.alloc_tensor"(%arena) <{static_offset = 0 : i64, operandSegmentSizes = array<i32: 1, 0, 0>}> : (!memory.storage) -> memref<64xi8, "L1">
    "memory.kill_object"(%arena) : (!memory.storage) -> ()
    "vendor.step"(%in, %a) {memory.borrows} : (memref<64xi8, "L1">, memref<64xi8, "L1">) -> ()
    "vendor.step"(%a, %out) {memory.borrows} : (memref<64xi8, "L1">, memref<64xi8, "L1">) -> ()
    "memory.kill_object"(%a) : (memref<64xi8, "L1">) -> ()
    "func.return"() : () -> ()
  }) : () -> ()
}) : () -> ()

