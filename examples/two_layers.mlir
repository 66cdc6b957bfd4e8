// y = tanh(x @ up) @ down + x. Read it after any passes, for example:
//   memplan-opt examples/two_layers.mlir -p simplify,fuse,bufferize,in-place,stream
func.func @main(%x: tensor<256x64xf32>, %up: tensor<64x512xf32>, %down: tensor<512x64xf32>) -> tensor<256x64xf32> {
  %zero = arith.constant 0.0 : f32
  %wide = tensor.empty() : tensor<256x512xf32>
  %wide_zeros = linalg.fill ins(%zero : f32) outs(%wide : tensor<256x512xf32>) -> tensor<256x512xf32>
  %hidden = linalg.matmul ins(%x, %up : tensor<256x64xf32>, tensor<64x512xf32>)
      outs(%wide_zeros : tensor<256x512xf32>) -> tensor<256x512xf32>
  %active = linalg.tanh ins(%hidden : tensor<256x512xf32>) outs(%wide : tensor<256x512xf32>) -> tensor<256x512xf32>
  %narrow = tensor.empty() : tensor<256x64xf32>
  %narrow_zeros = linalg.fill ins(%zero : f32) outs(%narrow : tensor<256x64xf32>) -> tensor<256x64xf32>
  %update = linalg.matmul ins(%active, %down : tensor<256x512xf32>, tensor<512x64xf32>)
      outs(%narrow_zeros : tensor<256x64xf32>) -> tensor<256x64xf32>
  %y = linalg.add ins(%update, %x : tensor<256x64xf32>, tensor<256x64xf32>)
      outs(%narrow : tensor<256x64xf32>) -> tensor<256x64xf32>
  return %y : tensor<256x64xf32>
}
