builtin.module {
  func.func @main(%in: memref<64xi8, "L1">, %out: memref<64xi8, "L1">) {
    %0 = arith.constant 32768 : i64
    %1 = arith.constant 0 : i64
    %2 = arith.constant 1 : i64
    %3 = llvm.inttoptr %0 : i64 to !llvm.ptr
    %4 = arith.constant 64 : index
    %5 = arith.index_cast %4 : index to i64
    %6 = llvm.mlir.undef : !llvm.struct<(!llvm.ptr, !llvm.ptr, i64, !llvm.array<1 x i64>, !llvm.array<1 x i64>)>
    %7 = llvm.insertvalue %3, %6[0] : !llvm.struct<(!llvm.ptr, !llvm.ptr, i64, !llvm.array<1 x i64>, !llvm.array<1 x i64>)>
    %8 = llvm.insertvalue %3, %7[1] : !llvm.struct<(!llvm.ptr, !llvm.ptr, i64, !llvm.array<1 x i64>, !llvm.array<1 x i64>)>
    %9 = llvm.insertvalue %1, %8[2] : !llvm.struct<(!llvm.ptr, !llvm.ptr, i64, !llvm.array<1 x i64>, !llvm.array<1 x i64>)>
    %10 = llvm.insertvalue %5, %9[3, 0] : !llvm.struct<(!llvm.ptr, !llvm.ptr, i64, !llvm.array<1 x i64>, !llvm.array<1 x i64>)>
    %11 = llvm.insertvalue %2, %10[4, 0] : !llvm.struct<(!llvm.ptr, !llvm.ptr, i64, !llvm.array<1 x i64>, !llvm.array<1 x i64>)>
    %arena = builtin.unrealized_conversion_cast %11 : !llvm.struct<(!llvm.ptr, !llvm.ptr, i64, !llvm.array<1 x i64>, !llvm.array<1 x i64>)> to memref<64xi8, "L1"> {memory.arena, memory.base = 32768 : i64, memory.device = -1 : i64, memory.scope = "L1"}
    %12 = arith.constant 0 : index
    %a = memref.view %arena[%12][] {memory.offset = 0 : i64} : memref<64xi8, "L1"> to memref<64xi8, "L1">
    "vendor.step"(%in, %a) {memory.borrows} : (memref<64xi8, "L1">, memref<64xi8, "L1">) -> ()
    "vendor.step"(%a, %out) {memory.borrows} : (memref<64xi8, "L1">, memref<64xi8, "L1">) -> ()
    func.return
  }
}

