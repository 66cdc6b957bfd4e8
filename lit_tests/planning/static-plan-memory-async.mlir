// RUN: memplan-opt --allow-unregistered-dialect %s -p static-plan-memory,lower-alloc-tensor,kill-after-last-use,verify-memory-plan,convert-memory-to-memref | filecheck %s

func.func private @fill(memref<16xf32>)

func.func @main() {
  %a = memref.alloc() : memref<16xf32>
  %b = memref.alloc() : memref<16xf32>
  %c = memref.alloc() : memref<16xf32>
  func.call @fill(%a) : (memref<16xf32>) -> ()
  %token = "async.execute"() ({
    func.call @fill(%a) : (memref<16xf32>) -> ()
    "async.yield"() : () -> ()
  }) : () -> !async.token
  func.call @fill(%b) : (memref<16xf32>) -> ()
  "async.await"(%token) : (!async.token) -> ()
  func.call @fill(%c) : (memref<16xf32>) -> ()
  return
}
// CHECK: %arena = memref.alloc() {{.*}} : memref<128xi8>
// CHECK: %a = memref.view {{.*}} {memory.offset = 0 : i64}
// CHECK: %b = memref.view {{.*}} {memory.offset = 64 : i64}
// CHECK: async.await
// CHECK: %c = memref.view {{.*}} {memory.offset = 0 : i64}
// CHECK: memref.dealloc %arena
