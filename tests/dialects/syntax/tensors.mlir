func.func @reshapes(%a: tensor<?x6xf32>, %n: index, %one: tensor<1x1xf32>) {
  %shape = tensor.from_elements %n, %n, %n : tensor<3xindex>
  %0 = tensor.reshape %a(%shape) : (tensor<?x6xf32>, tensor<3xindex>) -> tensor<?x?x2xf32>
  %1 = tensor.collapse_shape %a [[0, 1]] : tensor<?x6xf32> into tensor<?xf32>
  %2 = tensor.expand_shape %a [[0], [1, 2]] output_shape [%n, 2, 3] : tensor<?x6xf32> into tensor<?x2x3xf32>
  %3 = tensor.collapse_shape %one [] : tensor<1x1xf32> into tensor<f32>
  %4 = tensor.expand_shape %3 [] output_shape [1] : tensor<f32> into tensor<1xf32>
  %5 = tensor.cast %a : tensor<?x6xf32> to tensor<*xf32>
  %6 = tensor.rank %5 : tensor<*xf32>
  %7 = tensor.dim {note} %a, %n : tensor<?x6xf32>
  %bits = tensor.bitcast %a : tensor<?x6xf32> to tensor<?x6xi32>
  %8 = tensor.empty(%n) {note} : tensor<?x2xi1>
  return
}
// -----
func.func @parts(%a: tensor<4x6xf32>, %n: index, %x: f32, %s: tensor<f32>) {
  %0 = tensor.extract_slice %a[1, %n] [1, 3] [1, 2] : tensor<4x6xf32> to tensor<3xf32>
  %1 = tensor.insert_slice %0 into %a[0, 5] [3, 1] [1, 1] : tensor<3xf32> into tensor<4x6xf32>
  %2 = tensor.extract_slice %a[3, 0] [4, %n] [-1, 1] : tensor<4x6xf32> to tensor<4x?xf32>
  %3 = tensor.pad %a nofold low[1, %n] high[0, 2] {
  ^bb0(%i: index, %j: index):
    tensor.yield %x : f32
  } {note} : tensor<4x6xf32> to tensor<5x9xf32>
  %4 = tensor.concat dim(1) %a, %2 : (tensor<4x6xf32>, tensor<4x?xf32>) -> tensor<4x?xf32>
  %5 = tensor.generate %n {
  ^bb0(%i: index, %j: index):
    %e = tensor.extract %a[%i, %j] : tensor<4x6xf32>
    tensor.yield %e : f32
  } : tensor<?x2xf32>
  %6 = tensor.generate {
  ^bb0(%i: index):
    tensor.yield %i : index
  } : tensor<3xindex>
  %7 = tensor.extract %s[] : tensor<f32>
  %8 = tensor.insert %7 into %a[%n, %n] : tensor<4x6xf32>
  %9 = tensor.splat %x[%n] : tensor<?x2xf32>
  %10 = tensor.from_elements %x : tensor<f32>
  %11 = tensor.from_elements : tensor<0xf32>
  return
}
// -----
#all = affine_map<(i, j) -> (i, j)>
#row = affine_map<(i, j) -> (i)>
func.func @generic(%a: tensor<4x?xf32>, %x: f32, %m: tensor<4xf32>, %k: tensor<4xindex>) {
  %0:2 = linalg.generic {indexing_maps = [#all, affine_map<(i, j) -> ()>, #row, #row],
                         iterator_types = ["parallel", "reduction"], doc = "d", library_call = "c"}
      ins(%a, %x : tensor<4x?xf32>, f32) outs(%m, %k : tensor<4xf32>, tensor<4xindex>) attrs = {note} {
  ^bb0(%e: f32, %s: f32, %most: f32, %at: index):
    %j = linalg.index 1 : index
    linalg.yield %e, %j : f32, index
  } -> (tensor<4xf32>, tensor<4xindex>)
  %1 = linalg.softmax dimension(1) ins(%a : tensor<4x?xf32>) outs(%a : tensor<4x?xf32>) -> tensor<4x?xf32>
  return
}
// -----
func.func @short_forms(%a: tensor<4x6xf32>, %r: tensor<4xf32>, %t: tensor<6x4xf32>, %b: tensor<4x6xi1>,
                       %k: tensor<4x6xindex>, %ki: tensor<4xindex>, %s: tensor<f32>) {
  %0 = linalg.map { arith.subf {fastmath = #arith.fastmath<fast>} } ins(%a, %a : tensor<4x6xf32>, tensor<4x6xf32>) outs(%a : tensor<4x6xf32>)
  %1 = linalg.map { arith.cmpf {predicate = 1} } ins(%a, %a : tensor<4x6xf32>, tensor<4x6xf32>) outs(%b : tensor<4x6xi1>) {note}
  %2 = linalg.map outs(%k : tensor<4x6xindex>) (%init: index) {
    %j = linalg.index 1 : index
    linalg.yield %j : index
  }
  %3 = linalg.reduce { arith.subf } ins(%a : tensor<4x6xf32>) outs(%r : tensor<4xf32>) dimensions = [1] {note}
  %4:2 = linalg.reduce ins(%a, %k : tensor<4x6xf32>, tensor<4x6xindex>) outs(%r, %ki : tensor<4xf32>, tensor<4xindex>) dimensions = [1]
    (%e: f32, %i: index, %most: f32, %at: index) {
      linalg.yield %e, %at : f32, index
    }
  %5 = linalg.transpose ins(%a : tensor<4x6xf32>) outs(%t : tensor<6x4xf32>) permutation = [1, 0] {note}
  %6 = linalg.broadcast ins(%ki : tensor<4xindex>) outs(%k : tensor<4x6xindex>) dimensions = [1]
  %7 = linalg.broadcast ins(%s : tensor<f32>) outs(%a : tensor<4x6xf32>) dimensions = [0, 1]
  %8 = linalg.reduce ins(%b : tensor<4x6xi1>) outs(%s : tensor<f32>) dimensions = [0, 1] (%e: i1, %sum: f32) {
    linalg.yield %sum : f32
  }
  return
}
// -----
#a = affine_map<(m, n, k) -> (k, m)>
#b = affine_map<(m, n, k) -> (k, n)>
#c = affine_map<(m, n, k) -> (m, n)>
func.func @named(%a: memref<4x4xi8>, %c: memref<4x4xi32>, %v: memref<4xi32>, %i: index, %k: memref<4xindex>) {
  linalg.matmul indexing_maps = [#a, #b, #c] {cast = #linalg.type_fn<cast_unsigned>, note}
    ins(%a, %a : memref<4x4xi8>, memref<4x4xi8>) outs(%c : memref<4x4xi32>)
  linalg.contract indexing_maps = [#a, #b, #c] ins(%a, %a : memref<4x4xi8>, memref<4x4xi8>) outs(%c : memref<4x4xi32>)
  linalg.copy {cast = #linalg.type_fn<cast_unsigned>} ins(%a : memref<4x4xi8>) outs(%c : memref<4x4xi32>)
  linalg.fill ins(%i : index) outs(%k : memref<4xindex>)
  linalg.add {note} ins(%c, %c : memref<4x4xi32>, memref<4x4xi32>) outs(%c : memref<4x4xi32>)
  linalg.elementwise kind=#linalg.elementwise_kind<max_unsigned>
    indexing_maps = [affine_map<(i, j) -> (j, i)>, affine_map<(i, j) -> (j)>, affine_map<(i, j) -> (i, j)>]
    ins(%c, %v : memref<4x4xi32>, memref<4xi32>) outs(%c : memref<4x4xi32>)
  return
}
