// RUN: memplan-opt %s -p 'stream{memory_limit=3000}' | filecheck %s
// RUN: memplan-opt %s -p 'stream{memory_limit=3000},stream' | filecheck %s

// A three-row window shares two rows with the next iteration. Only those are loop-carried.
// CHECK-LABEL: @window
// CHECK-NOT:  memref.alloc() : memref<66x66xf32>
// CHECK:      %[[HALO:.*]] = memref.alloc() : memref<2x66xf32>
// CHECK:      scf.for
// CHECK:        memref.alloc() : memref<{{[3-9]}}x66xf32>
// CHECK:        "memref.copy"(%[[HALO]],
// CHECK:        math.exp
// CHECK:        arith.mulf
// CHECK:        "memref.copy"(%{{.*}}, %[[HALO]])
func.func @window(%x: memref<66x66xf32>, %filter: memref<3x3xf32>) -> memref<64x64xf32> {
  %zero = arith.constant 0.0 : f32
  %a = memref.alloc() : memref<66x66xf32>
  linalg.exp ins(%x : memref<66x66xf32>) outs(%a : memref<66x66xf32>)
  %y = memref.alloc() : memref<64x64xf32>
  linalg.fill ins(%zero : f32) outs(%y : memref<64x64xf32>)
  linalg.conv_2d ins(%a, %filter : memref<66x66xf32>, memref<3x3xf32>) outs(%y : memref<64x64xf32>)
  return %y : memref<64x64xf32>
}
