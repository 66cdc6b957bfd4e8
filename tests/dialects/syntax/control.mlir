func.func @loops(%n: index, %x: f32, %i: i32, %c: i1) {
  %0 = scf.for %k = %n to %n step %n iter_args(%a = %x) -> f32 {
    scf.yield %a : f32
  } {note}
  scf.for unsigned %k = %i to %i step %i : i32 {
  }
  %1:2 = scf.while (%a = %x) : (f32) -> (f32, i32) {
    scf.condition(%c) %a, %i : f32, i32
  } do {
  ^bb0(%a: f32, %b: i32):
    scf.yield %a : f32
  } attributes {note}
  scf.while : () -> () {
    scf.condition(%c)
  } do {
    scf.yield
  }
  return
}
// -----
func.func @choices(%n: index, %x: f32, %c: i1) {
  %0 = scf.if %c -> f32 {
    scf.yield %x : f32
  } else {
    scf.yield %x : f32
  } {note}
  scf.if %c {
  }
  scf.if %c {
  } else {
    %1 = arith.negf %x : f32
  }
  %2:2 = scf.index_switch %n {note} -> f32, index
  case -2 {
    scf.yield %x, %n : f32, index
  }
  default {
    scf.yield %x, %n : f32, index
  }
  scf.index_switch %n
  case 1 {
    scf.yield
  }
  default {
  }
  %3 = scf.execute_region -> f32 no_inline {
    cf.br ^next(%x : f32)
  ^next(%y: f32):
    scf.yield %y : f32
  } {note}
  scf.execute_region {
    scf.yield
  }
  return
}
// -----
func.func @parallel(%n: index, %x: f32, %t: tensor<8xf32>, %part: tensor<2xf32>) {
  scf.parallel (%i, %j) = (%n, %n) to (%n, %n) step (%n, %n) {
  } {note}
  %0:2 = scf.parallel (%i) = (%n) to (%n) step (%n) init (%x, %n) -> (f32, index) {
    scf.reduce(%x, %i : f32, index) {
    ^bb0(%a: f32, %b: f32):
      scf.reduce.return %a : f32
    }, {
    ^bb0(%a: index, %b: index):
      scf.reduce.return %b : index
    }
  }
  scf.forall (%i, %j) in (4, %n) {
  } {note}
  %1 = scf.forall (%i) = (0) to (%n) step (2) shared_outs(%o = %t) -> (tensor<8xf32>) {
    scf.forall.in_parallel {
      tensor.parallel_insert_slice %part into %o[%i] [2] [1] : tensor<2xf32> into tensor<8xf32>
    }
  }
  return
}
// -----
func.func @branches(%c: i1, %i: i32, %x: f32) -> f32 {
  cf.cond_br %c weights([3, 1]), ^pick, ^end(%x : f32)
^pick:
  cf.switch %i : i32, [
    default: ^end(%x : f32),
    -1: ^pick,
    7: ^end(%x : f32)
  ]
^end(%y: f32):
  return %y : f32
}
// -----
func.func @expressions(%n: index, %m: index) {
  %0 = affine.apply affine_map<()[s0, s1] -> (s0 * s1)>()[%n, %m]
  %1 = affine.apply affine_map<(i)[s] -> (i floordiv s + (i ceildiv 4) * 3 - i mod s)>(%n)[%m] {note}
  %2 = affine.min affine_map<(i) -> (8 - i, 3)>(%n)
  %3 = affine.max affine_map<()[s] -> (s - 1, 0)>()[%m]
  %4 = affine.apply affine_map<() -> (-5)>()
  return
}
// -----
func.func @affine(%a: memref<8x8xf32>, %s: memref<f32>, %n: index, %x: f32) {
  affine.for %i = 0 to %n step 2 {
    %0 = affine.for %j = max affine_map<(i) -> (i, 1)>(%i) to min affine_map<()[n] -> (n, 8)>()[%n] iter_args(%sum = %x) -> f32 {
      %e = affine.load %a[%j - %i, symbol(%n) + %i floordiv 2] {note} : memref<8x8xf32>
      affine.yield %e : f32
    }
    affine.if affine_set<(i)[n] : (i - n >= 0, i mod 2 == 0)>(%i)[%n] {
      affine.store %0, %a[%i, 3] : memref<8x8xf32>
    } else {
      affine.store %0, %s[] : memref<f32>
    }
    %1 = affine.if affine_set<(i) : (i >= 0)>(%i) -> f32 {
      affine.yield %x : f32
    } else {
      affine.yield %0 : f32
    } {note}
    %2 = affine.parallel (%j, %k) = (0, max(%i, 2)) to (min(symbol(%n), %i + 4), 8) step (1, 2) reduce ("maximumf") -> f32 {
      affine.yield %x : f32
    }
  } {note}
  affine.parallel (%i) = (0) to (4) {
  }
  return
}
