func.func @floats(%a: f32, %b: f32, %h: f16, %i: i32) {
  %0 = arith.addf %a, %b fastmath<fast> {note} : f32
  %1 = arith.subf %a, %b downward fastmath<nnan,ninf> : f32
  %2 = arith.remf %a, %b : f32
  %3 = arith.cmpf une, %a, %b fastmath<nnan> {note = 1} : f32
  %4 = arith.extf %h fastmath<contract> : f16 to f32
  %5 = arith.truncf %a to_nearest_even fastmath<fast> : f32 to f16
  %6 = arith.truncf %a : f32 to bf16
  %7 = arith.negf %a : f32
  %8 = arith.bitcast %a : f32 to i32
  %9 = arith.uitofp %i nneg : i32 to f64
  %10 = arith.maxnumf %a, %b : f32
  %11 = arith.fptoui %a : f32 to i8
  %flushed = arith.flush_denormals %a : f32
  %12 = arith.select %3, %a, %b {note} : f32
  return
}
// -----
func.func @integers(%a: i32, %b: i32, %n: index) {
  %0 = arith.addi %a, %b overflow<nsw, nuw> : i32
  %1 = arith.divsi %a, %b exact : i32
  %2 = arith.shrui %a, %b exact : i32
  %3 = arith.trunci %a overflow<nsw> : i32 to i8
  %4 = arith.trunci %a : i32 to i1
  %5 = arith.extui %a nneg : i32 to i64
  %6 = arith.index_castui %a : i32 to index
  %7 = arith.index_castui %n nneg : index to i16
  %8, %9 = arith.addui_extended %a, %b : i32, i1
  %10:2 = arith.mulsi_extended %a, %b : i32
  %11 = arith.cmpi ult, %10#1, %b {note} : i32
  %12 = arith.ceildivsi %n, %n : index
  %13 = arith.remui %a, %b : i32
  %difference, %borrow = arith.subui_extended %a, %b : i32, i1
  %14 = arith.extsi %4 : i1 to i64
  return
}
// -----
func.func @elements(%a: tensor<?x2xf32>, %v: vector<4xi8>, %c: i1) {
  %0 = arith.cmpf ogt, %a, %a : tensor<?x2xf32>
  %1 = arith.select %0, %a, %a : tensor<?x2xi1>, tensor<?x2xf32>
  %2 = arith.select %c, %a, %a : tensor<?x2xf32>
  %3 = arith.fptosi %a : tensor<?x2xf32> to tensor<?x2xi16>
  %4 = arith.index_cast %3 : tensor<?x2xi16> to tensor<?x2xindex>
  %5 = arith.cmpi eq, %v, %v : vector<4xi8>
  %6 = arith.extui %5 : vector<4xi1> to vector<4xi32>
  return
}
// -----
func.func @math(%a: f32, %i: i32) {
  %0 = math.erfc %a : f32
  %1 = math.isnan %a : f32
  %2 = math.isinf %a {fastmath = #arith.fastmath<nsz>} : f32
  %3 = math.isfinite %a : f32
  %4 = math.isnormal %a : f32
  %5, %6 = math.sincos %a : f32
  %7 = math.clampf %a to [%0, %5] : f32
  %8 = math.fma %a, %a, %a to_nearest_even : f32
  %9 = math.fpowi %a, %i : f32, i32
  %10 = math.ctlz %i : i32
  %11 = math.exp %a fastmath<afn> : f32
  return
}
// -----
func.func @constants() {
  %0 = arith.constant 0xFF800000 : f32
  %1 = arith.constant dense<0xFF800000> : tensor<2xf32>
  %2 = arith.constant dense<[1.5, 0x7F800000, -0.0, 1.0e+10, 16777216.0, 1.0e-45]> : tensor<6xf32>
  %3 = arith.constant dense<[0x7C00, 6.0e-8]> : tensor<2xf16>
  %4 = arith.constant dense<[[true, false], [false, true]]> : tensor<2x2xi1>
  %5 = arith.constant dense<> : tensor<0x3xi8>
  %6 = arith.constant dense<"0x0100000002000000"> : tensor<2xi32>
  %7 = arith.constant dense<[255, -1]> : tensor<2xi8>
  %8 = arith.constant dense<[-1, 4]> : tensor<2xindex>
  %9 = arith.constant -9223372036854775808 : i64
  %10 = arith.constant true
  %11 = arith.constant dense<7> : tensor<i64>
  %12 = arith.constant dense<[1.0, -0.0]> : tensor<2xf64>
  %13 = arith.constant dense<"0x0100010000010001000001000100000100010000010001000001000100000100010000010001000001000100000100010000010001000001000100000100010000010001000001000100000100010000010001000001000100000100010000010001000001000100000100010000"> : tensor<110xi1>
  return
}
// -----
module @named attributes {test.producer = "caf\C3\A9 \22<b>\22"} {
  func.func private @"f\C3\BCr"(memref<4xf32> {memory.captures}, i32) -> (i32 {test.note})
  func.func @main(%a: memref<4xf32> {memory.max_shape = array<i64: 4>}, %c: i1, %i: i32)
      attributes {llvm.emit_c_interface} {
    cf.assert %c, "trop \C3\A9lev\C3\A9"
    %0 = call @"f\C3\BCr"(%a, %i) : (memref<4xf32>, i32) -> i32
    return
  }
}
