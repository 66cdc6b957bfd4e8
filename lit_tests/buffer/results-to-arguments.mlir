// RUN: memplan-opt %s -p results-to-arguments | filecheck %s --check-prefixes CHECK,PRIVATE
// RUN: memplan-opt %s -p 'results-to-arguments{public=true},results-to-arguments{public=true}' | filecheck %s --check-prefixes CHECK,PUBLIC

// CHECK-LABEL: func.func private @ones(%n: index, %{{.*}}: memref<?xf32> {memory.result = 0 : i64}) {
// CHECK-NOT:   memref.alloc
// CHECK:       %[[OUT:.*]] = memref.reinterpret_cast {{.*}} sizes: [%n]
// CHECK-NEXT:  linalg.fill ins(%one : f32) outs(%[[OUT]]
func.func private @ones(%n: index) -> memref<?xf32> {
  %one = arith.constant 1.0 : f32
  %b = memref.alloc(%n) : memref<?xf32>
  linalg.fill ins(%one : f32) outs(%b : memref<?xf32>)
  return %b : memref<?xf32>
}

// CHECK-LABEL: func.func private @weights() -> memref<4xf32>
func.func private @weights() -> memref<4xf32> attributes {memory.initialiser} {
  %b = memref.alloc() : memref<4xf32>
  return %b : memref<4xf32>
}

// PRIVATE:      func.func @main(%n: index) -> memref<?xf32>
// PRIVATE:      %r = memref.alloc(%n)
// PRIVATE-NEXT: call @ones(%n, %r)

// PUBLIC:     func.func @main(%n: index, {{.*}} {memory.result = 0 : i64}) attributes {memory.result_shapes = @main_result_shapes}
// PUBLIC-NOT: memref.alloc
// PUBLIC:     call @ones
// PUBLIC:     func.func private @main_result_shapes(%[[N:.*]]: index) -> index
// PUBLIC-NEXT: return %[[N]]
func.func @main(%n: index) -> memref<?xf32> {
  %w = call @weights() : () -> memref<4xf32>
  %r = call @ones(%n) : (index) -> memref<?xf32>
  return %r : memref<?xf32>
}
