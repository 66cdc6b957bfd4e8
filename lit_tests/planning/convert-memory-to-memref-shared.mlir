// RUN: memplan-opt %s -p 'static-plan-memory,kill-after-last-use,convert-memory-to-memref{arena=shared}' | filecheck %s

// One arena, as large as the larger entry point needs.
// CHECK:     sym_name = "arena", type = memref<256xi8>
// CHECK-NOT: memref.global
// CHECK:     memref.get_global @arena : memref<256xi8>
// CHECK:     memref.get_global @arena : memref<256xi8>
func.func @small(%x: memref<16xf32>) {
  %a = memref.alloc() : memref<16xf32>
  memref.copy %x, %a : memref<16xf32> to memref<16xf32>
  memref.copy %a, %x : memref<16xf32> to memref<16xf32>
  return
}
func.func @large(%x: memref<64xf32>) {
  %a = memref.alloc() : memref<64xf32>
  memref.copy %x, %a : memref<64xf32> to memref<64xf32>
  memref.copy %a, %x : memref<64xf32> to memref<64xf32>
  return
}
