// RUN: memplan-opt %s -p 'stream{alignment=8 has-data-cache=false has-scarce-memory=true vector_bytes=4}' | filecheck %s
// RUN: memplan-opt %s -p 'stream{alignment=8 has-data-cache=false has-scarce-memory=true vector_bytes=4 memory_limit=100000}' \
// RUN:   | filecheck %s --check-prefix=ROOMY

#all = affine_map<(i, j) -> (i, j)>
#column = affine_map<(i, j) -> (j)>
#none = affine_map<(i, j) -> ()>

// %a is read again after its reduction. It is rematerialized, and never allocated in full.
// CHECK-LABEL: @excite
// CHECK-NOT:  memref.alloc() : memref<64x64xf32>
// CHECK:      scf.for
// CHECK:        arith.negf
// CHECK:        arith.addf
// CHECK:      scf.for
// CHECK:        arith.negf
// CHECK:        math.exp

// When the program already fits memory_limit, it is not streamed.
// ROOMY-LABEL: @excite
// ROOMY:      memref.alloc() : memref<64x64xf32>
// ROOMY-NOT:  scf.for
func.func @excite(%x: memref<64x64xf32>) -> memref<64xf32> {
  %zero = arith.constant 0.0 : f32
  %a = memref.alloc() : memref<64x64xf32>
  linalg.negf ins(%x : memref<64x64xf32>) outs(%a : memref<64x64xf32>)
  %sums = memref.alloc() : memref<f32>
  linalg.fill ins(%zero : f32) outs(%sums : memref<f32>)
  linalg.generic {indexing_maps = [#all, #none], iterator_types = ["reduction", "reduction"]}
      ins(%a : memref<64x64xf32>) outs(%sums : memref<f32>) {
  ^bb0(%term: f32, %sum: f32):
    %0 = arith.addf %sum, %term : f32
    linalg.yield %0 : f32
  }
  %y = memref.alloc() : memref<64xf32>
  linalg.fill ins(%zero : f32) outs(%y : memref<64xf32>)
  linalg.generic {indexing_maps = [#all, #none, #column], iterator_types = ["reduction", "parallel"]}
      ins(%a, %sums : memref<64x64xf32>, memref<f32>) outs(%y : memref<64xf32>) {
  ^bb0(%term: f32, %gate: f32, %sum: f32):
    %0 = arith.mulf %term, %gate : f32
    %1 = math.exp %0 : f32
    %2 = arith.addf %sum, %1 : f32
    linalg.yield %2 : f32
  }
  return %y : memref<64xf32>
}
