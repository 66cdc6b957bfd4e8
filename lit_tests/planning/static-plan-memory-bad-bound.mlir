// RUN: not memplan-opt %s -p 'static-plan-memory{strategy=pool}' 2>&1 | filecheck %s

// CHECK: bad-bound.mlir:4:{{[0-9]+}}: error: argument 0 (%n: index) of @main: expected memory.range = array<i64: ...>
func.func @main(%n: index {memory.range = array<f32: 0.0, 4.5>}) {
  %a = memref.alloc(%n) : memref<?xf32>
  return
}
