// Streamed, with a folded weight and a result that became an argument.
!X = tensor<?x4xf32>
!H = tensor<?x64xf32>
func.func @main(%x: !X {memory.max_shape = array<i64: 4096, 4>, memory.min_shape = array<i64: 1, 4>},
                %w: tensor<4x64xf32> {memory.param}) -> !X {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %n = tensor.dim %x, %c0 : !X
  %0 = tensor.empty(%n) : !H
  %1 = linalg.fill ins(%zero : f32) outs(%0 : !H) -> !H
  %2 = linalg.matmul ins(%x, %w : !X, tensor<4x64xf32>) outs(%1 : !H) -> !H
  %3 = linalg.tanh ins(%2 : !H) outs(%0 : !H) -> !H
  %4 = tensor.empty() : tensor<64x4xf32>
  %5 = linalg.transpose ins(%w : tensor<4x64xf32>) outs(%4 : tensor<64x4xf32>) permutation = [1, 0]
  %6 = tensor.empty(%n) : !X
  %7 = linalg.fill ins(%zero : f32) outs(%6 : !X) -> !X
  %8 = linalg.matmul ins(%3, %5 : !H, tensor<64x4xf32>) outs(%7 : !X) -> !X
  return %8 : !X
}
