builtin.module {
  func.func @main(%in: memref<64xi8, "L1">, %out: memref<64xi8, "L1">) {
    %arena = memory.alloc_storage(64) {memory.arena, memory.base = 32768 : i64, alignment = 1 : i64, scope = "L1"}
    %a = memory.alloc_tensor %arena[0] : memref<64xi8, "L1">
    memory.kill_object %arena : !memory.storage
    "vendor.step"(%in, %a) {memory.borrows} : (memref<64xi8, "L1">, memref<64xi8, "L1">) -> ()
    "vendor.step"(%a, %out) {memory.borrows} : (memref<64xi8, "L1">, memref<64xi8, "L1">) -> ()
    memory.kill_object %a : memref<64xi8, "L1">
    func.return
  }
}

