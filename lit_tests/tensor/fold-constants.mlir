// RUN: memplan-opt %s -p fold-constants | filecheck %s
// RUN: memplan-opt %s -p fold-constants,fold-constants | filecheck %s

// The broadcast would be far larger than its weights, so only its input is stored.
// CHECK-LABEL: @main(
// CHECK-NEXT: %root = func.call @main_initialiser(%w)
// CHECK-NOT:  linalg.sqrt
// CHECK:      linalg.broadcast ins(%root
// CHECK:      func.func private @main_initialiser({{.*}} attributes {memory.initialiser}
// CHECK:      linalg.sqrt
func.func @main(%x: tensor<100x8xf32>, %w: tensor<8xf32> {memory.param}) -> tensor<100x8xf32> {
  %small = tensor.empty() : tensor<8xf32>
  %root = linalg.sqrt ins(%w : tensor<8xf32>) outs(%small : tensor<8xf32>) -> tensor<8xf32>
  %e = tensor.empty() : tensor<100x8xf32>
  %wide = linalg.broadcast ins(%root : tensor<8xf32>) outs(%e : tensor<100x8xf32>) dimensions = [0]
  %y = linalg.add ins(%x, %wide : tensor<100x8xf32>, tensor<100x8xf32>) outs(%e : tensor<100x8xf32>) -> tensor<100x8xf32>
  return %y : tensor<100x8xf32>
}

// Only the last tensor of a weight-only chain is stored.
// CHECK-LABEL: @chain(
// CHECK-NEXT: %scale = func.call @chain_initialiser(%v, %w) : {{.*}} -> tensor<8xf32>
// CHECK:      linalg.mul ins(%x, %scale
// CHECK:      func.func private @chain_initialiser(
// CHECK:      linalg.sqrt
// CHECK:      arith.divf
func.func @chain(%x: tensor<8xf32>, %v: tensor<8xf32> {memory.param}, %w: tensor<8xf32> {memory.param}) -> tensor<8xf32> {
  %empty = tensor.empty() : tensor<8xf32>
  %root = linalg.sqrt ins(%v : tensor<8xf32>) outs(%empty : tensor<8xf32>) -> tensor<8xf32>
  %scale = linalg.div ins(%w, %root : tensor<8xf32>, tensor<8xf32>) outs(%empty : tensor<8xf32>) -> tensor<8xf32>
  %y = linalg.mul ins(%x, %scale : tensor<8xf32>, tensor<8xf32>) outs(%empty : tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// A small table that is expensive to compute is stored, although it depends on no weight.
// CHECK-LABEL: @table(
// CHECK-NEXT: %sines = func.call @table_initialiser()
// CHECK-NEXT: return %sines
func.func @table() -> tensor<64xf32> {
  %empty = tensor.empty() : tensor<64xf32>
  %sines = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]} outs(%empty : tensor<64xf32>) {
  ^bb0(%old: f32):
    %i = linalg.index 0 : index
    %integer = arith.index_cast %i : index to i32
    %angle = arith.sitofp %integer : i32 to f32
    %sine = math.sin %angle : f32
    linalg.yield %sine : f32
  } -> tensor<64xf32>
  return %sines : tensor<64xf32>
}

// An integer division may fail, so it is not hoisted out of its branch.
// CHECK-LABEL: @guarded(
// CHECK-NEXT: scf.if
// CHECK:      arith.divsi
// CHECK:      scf.yield %quotient
func.func @guarded(%condition: i1, %x: tensor<8xi32>, %w: tensor<8xi32> {memory.param}) -> tensor<8xi32> {
  %y = scf.if %condition -> tensor<8xi32> {
    %empty = tensor.empty() : tensor<8xi32>
    %quotient = linalg.div ins(%w, %w : tensor<8xi32>, tensor<8xi32>) outs(%empty : tensor<8xi32>) -> tensor<8xi32>
    scf.yield %quotient : tensor<8xi32>
  } else {
    scf.yield %x : tensor<8xi32>
  }
  return %y : tensor<8xi32>
}

// An argument without `memory.param` may differ between calls.
// CHECK-LABEL: @not_a_parameter(
// CHECK-NOT:  func.call
// CHECK:      linalg.sqrt ins(%x
// CHECK-NOT:  initialiser
func.func @not_a_parameter(%x: tensor<8xf32>) -> tensor<8xf32> {
  %empty = tensor.empty() : tensor<8xf32>
  %root = linalg.sqrt ins(%x : tensor<8xf32>) outs(%empty : tensor<8xf32>) -> tensor<8xf32>
  return %root : tensor<8xf32>
}
