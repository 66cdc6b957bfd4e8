// RUN: memplan-opt --allow-unregistered-dialect %s -p bufferize | filecheck %s

// A region that may run after its op ends reads a copy, so %a can be updated in place.
func.func @main(%x: tensor<16xf32>, %s: f32, %i: index) -> tensor<16xf32> {
  %e = tensor.empty() : tensor<16xf32>
  %a = linalg.add ins(%x, %x : tensor<16xf32>, tensor<16xf32>) outs(%e : tensor<16xf32>) -> tensor<16xf32>
  %token = "async.execute"() ({
    %element = tensor.extract %a[%i] : tensor<16xf32>
    "other.print"(%element) : (f32) -> ()
    "async.yield"() : () -> ()
  }) : () -> !async.token
  %b = tensor.insert %s into %a[%i] : tensor<16xf32>
  "async.await"(%token) : (!async.token) -> ()
  return %b : tensor<16xf32>
}
// CHECK: linalg.add {{.*}} outs(%a :
// CHECK-NEXT: %[[COPY:.*]] = memref.alloc()
// CHECK-NEXT: memref.copy{{.*}}%a, %[[COPY]]
// CHECK: memref.load %[[COPY]][%i]
// CHECK: memref.store %s, %a[%i]
