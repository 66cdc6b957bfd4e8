// RUN: memplan-opt %s -p inline-repeats | filecheck %s

// CHECK-LABEL: @main(
// CHECK-NEXT: %[[A:.*]] = math.exp %x
// CHECK-NEXT: %[[B:.*]] = math.exp %[[A]]
// CHECK-NEXT: func.call @other(%[[B]])
// CHECK-NOT:  @layer
func.func private @other(f32) -> f32
func.func @main(%x: f32) -> f32 {
  %0 = func.call @layer(%x) : (f32) -> f32
  %1 = func.call @layer(%0) : (f32) -> f32
  %2 = func.call @other(%1) : (f32) -> f32
  return %2 : f32
}
func.func private @layer(%x: f32) -> f32 attributes {memory.repeated} {
  %y = math.exp %x : f32
  return %y : f32
}
