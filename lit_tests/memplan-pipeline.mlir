// RUN: memplan-opt %S/../examples/two_layers.mlir -p memplan-pipeline | filecheck %s
// RUN: memplan-opt %S/../examples/two_layers.mlir -p memplan-pipeline > %t
// RUN: memplan-opt %S/../examples/two_layers.mlir -p memplan-pipeline,memplan-pipeline | diff %t -
// RUN: memplan-opt %S/../examples/two_layers.mlir -p 'memplan-pipeline{stream=false}' | filecheck %s --check-prefix WHOLE

// One arena of under 100,000 bytes, and the result.
// CHECK-LABEL: @main
// CHECK-NOT:  tensor<
// CHECK:      %[[ARENA:.*]] = memref.alloc() {{.*}}memref<{{[0-9]?[0-9][0-9][0-9][0-9]}}xi8>
// CHECK:      scf.for
// CHECK:        memref.view %[[ARENA]]
// CHECK:      memref.dealloc %[[ARENA]]
// CHECK-NEXT: return

// WHOLE:      memref.alloc() {{.*}}memref<524288xi8>
// WHOLE-NOT:  scf.for
