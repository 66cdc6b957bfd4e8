// RUN: memplan-opt %s -p simplify-sizes | filecheck %s
// RUN: memplan-opt %s -p simplify-sizes,simplify-sizes | filecheck %s

// The first check is proven. The second is hoisted to the entry and implies the third.
// CHECK-LABEL: @checks
// CHECK:      %[[N:.*]] = tensor.dim %x
// CHECK-NEXT: %[[M:.*]] = tensor.dim %y
// CHECK-NEXT: %[[SAME:.*]] = arith.cmpi eq, %[[N]], %[[M]]
// CHECK-NEXT: cf.assert %[[SAME]], "lengths differ"
// CHECK-NEXT: %a = tensor.empty(%[[N]])
// CHECK-NEXT: %b = tensor.empty(%[[N]])
// CHECK-NEXT: return
func.func @checks(%x: tensor<?xf32>, %y: tensor<?xf32>) -> (tensor<?xf32>, tensor<?xf32>) {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %x, %c0 : tensor<?xf32>
  %m = tensor.dim %y, %c0 : tensor<?xf32>
  %a = tensor.empty(%n) : tensor<?xf32>
  %natural = arith.cmpi sge, %n, %c0 : index
  cf.assert %natural, "negative"
  %same = arith.cmpi eq, %n, %m : index
  cf.assert %same, "lengths differ"
  %b = tensor.empty(%m) : tensor<?xf32>
  %fits = arith.cmpi sle, %m, %n : index
  cf.assert %fits, "too long"
  return %a, %b : tensor<?xf32>, tensor<?xf32>
}

// A computed dimension is the constant 4, so the types become static on that axis.
// CHECK-LABEL: @heads
// CHECK:      %[[N:.*]] = tensor.dim %x
// CHECK-NEXT: tensor.expand_shape %x {{.*}} output_shape [%[[N]], 3, 4]
// CHECK-NEXT: tensor.empty(%[[N]]) : tensor<3x?x4xf32>
// CHECK-NEXT: linalg.transpose
// CHECK-NEXT: tensor.cast {{.*}} : tensor<3x?x4xf32> to tensor<3x?x?xf32>
// CHECK-NEXT: return
func.func @heads(%x: tensor<?x12xf32>) -> tensor<3x?x?xf32> {
  %c0 = arith.constant 0 : index
  %c3 = arith.constant 3 : index
  %c12 = arith.constant 12 : index
  %n = tensor.dim %x, %c0 : tensor<?x12xf32>
  %all = arith.muli %n, %c12 : index
  %known = arith.muli %n, %c3 : index
  %rest = arith.divsi %all, %known : index
  %shape = tensor.from_elements %n, %c3, %rest : tensor<3xindex>
  %r = tensor.reshape %x(%shape) : (tensor<?x12xf32>, tensor<3xindex>) -> tensor<?x3x?xf32>
  %e = tensor.empty(%n, %rest) : tensor<3x?x?xf32>
  %t = linalg.transpose ins(%r : tensor<?x3x?xf32>) outs(%e : tensor<3x?x?xf32>) permutation = [1, 0, 2]
  return %t : tensor<3x?x?xf32>
}
