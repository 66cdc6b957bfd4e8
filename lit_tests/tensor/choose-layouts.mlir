// RUN: memplan-opt %s -p 'choose-layouts{vector_bytes=32 vector_registers=16}' | filecheck %s
// RUN: memplan-opt %s -p 'choose-layouts{vector_bytes=32 vector_registers=16 integer_unit=avx2}' | filecheck %s --check-prefix DOT
// RUN: memplan-opt %s -p 'choose-layouts{vector_bytes=32 vector_registers=16 pack_activations=true}' | filecheck %s --check-prefix PACK

// CHECK: builtin.module attributes {memory.laid_out}

// Weights are packed in panels of 16 columns, and the channels-last result is transposed back.
// CHECK-LABEL: @convolution
// CHECK:      %[[PACKED:.*]] = linalg.generic {{.*}} ins(%w {{.*}} tensor<2x4x3x3x16xf32>)
// CHECK:      %[[LAST:.*]] = linalg.generic {{.*}} floordiv 16{{.*}} mod 16{{.*}} ins(%x, %[[PACKED]]{{.*}} tensor<2x5x5x32xf32>)
// CHECK:      linalg.generic {{.*}} ins(%[[LAST]] {{.*}} tensor<2x32x5x5xf32>)
func.func @convolution(%x: tensor<2x4x7x7xf32>, %w: tensor<32x4x3x3xf32> {memory.param}) -> tensor<2x32x5x5xf32> {
  %zero = arith.constant 0.0 : f32
  %e = tensor.empty() : tensor<2x32x5x5xf32>
  %z = linalg.fill ins(%zero : f32) outs(%e : tensor<2x32x5x5xf32>) -> tensor<2x32x5x5xf32>
  %y = linalg.conv_2d_nchw_fchw ins(%x, %w : tensor<2x4x7x7xf32>, tensor<32x4x3x3xf32>) outs(%z : tensor<2x32x5x5xf32>) -> tensor<2x32x5x5xf32>
  return %y : tensor<2x32x5x5xf32>
}

// An elementwise op between two convolutions adopts the channels-last layout, as does a pad.
// CHECK-LABEL: @propagation(
// CHECK:      %activated = linalg.generic {{.*}} ins(%hidden : tensor<2x5x5x32xf32>) outs({{.*}} : tensor<2x5x5x32xf32>)
// CHECK:      %[[PADDED:.*]] = tensor.pad %activated low[0, 1, 1, 0] high[0, 1, 1, 0]
// CHECK:      linalg.generic {{.*}} ins(%[[PADDED]], {{.*}} outs({{.*}} : tensor<2x5x5x16xf32>)
// CHECK:      linalg.generic {{.*}} outs({{.*}} : tensor<2x16x5x5xf32>)
func.func @propagation(%x: tensor<2x4x7x7xf32>, %w: tensor<32x4x3x3xf32> {memory.param}, %v: tensor<16x32x3x3xf32> {memory.param}) -> tensor<2x16x5x5xf32> {
  %zero = arith.constant 0.0 : f32
  %zeros = arith.constant dense<0.0> : tensor<2x32x5x5xf32>
  %hidden = linalg.conv_2d_nchw_fchw ins(%x, %w : tensor<2x4x7x7xf32>, tensor<32x4x3x3xf32>) outs(%zeros : tensor<2x32x5x5xf32>) -> tensor<2x32x5x5xf32>
  %empty = tensor.empty() : tensor<2x32x5x5xf32>
  %activated = linalg.tanh ins(%hidden : tensor<2x32x5x5xf32>) outs(%empty : tensor<2x32x5x5xf32>) -> tensor<2x32x5x5xf32>
  %padded = tensor.pad %activated low[0, 0, 1, 1] high[0, 0, 1, 1] {
  ^bb0(%n: index, %c: index, %i: index, %j: index):
    tensor.yield %zero : f32
  } : tensor<2x32x5x5xf32> to tensor<2x32x7x7xf32>
  %initial = arith.constant dense<0.0> : tensor<2x16x5x5xf32>
  %y = linalg.conv_2d_nchw_fchw ins(%padded, %v : tensor<2x32x7x7xf32>, tensor<16x32x3x3xf32>) outs(%initial : tensor<2x16x5x5xf32>) -> tensor<2x16x5x5xf32>
  return %y : tensor<2x16x5x5xf32>
}

// Two results do not fill a vector, so the weights are made contiguous along the reduction loop.
// CHECK-LABEL: @few_results(
// CHECK:      %[[TRANSPOSED:.*]] = linalg.generic {{.*}} ins(%w {{.*}} outs({{.*}} : tensor<2x256xf32>)
// CHECK:      linalg.generic {{.*}} ins(%x, %[[TRANSPOSED]] :
func.func @few_results(%x: tensor<256xf32>, %w: tensor<256x2xf32> {memory.param}, %initial: tensor<2xf32>) -> tensor<2xf32> {
  %y = linalg.vecmat ins(%x, %w : tensor<256xf32>, tensor<256x2xf32>) outs(%initial : tensor<2xf32>) -> tensor<2xf32>
  return %y : tensor<2xf32>
}

// A lookup in tied weights reads the packed tensor, and checks its index against the original size.
// CHECK-LABEL: @tied_weights(
// CHECK:      %[[PACKED:.*]] = linalg.generic {{.*}} ins(%w {{.*}} outs({{.*}} : tensor<4x8x16xf32>)
// CHECK:      cf.assert {{.*}}dimension 0, whose size is 64
// CHECK:      %[[PANEL:.*]] = arith.divui %token
// CHECK-NEXT: %[[COLUMN:.*]] = arith.remui %token
// CHECK-NEXT: tensor.extract %[[PACKED]][%[[PANEL]], %{{.*}}, %[[COLUMN]]]
// CHECK:      linalg.generic {{.*}} ins(%[[PACKED]], %row
func.func @tied_weights(%token: index, %w: tensor<64x8xf32> {memory.param}, %initial: tensor<64xf32>) -> tensor<64xf32> {
  %empty = tensor.empty() : tensor<8xf32>
  %row = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]} outs(%empty : tensor<8xf32>) {
  ^bb0(%old: f32):
    %i = linalg.index 0 : index
    %element = tensor.extract %w[%token, %i] : tensor<64x8xf32>
    linalg.yield %element : f32
  } -> tensor<8xf32>
  %y = linalg.matvec ins(%w, %row : tensor<64x8xf32>, tensor<8xf32>) outs(%initial : tensor<64xf32>) -> tensor<64xf32>
  return %y : tensor<64xf32>
}

// With a 16-bit dot product, the weights are interleaved in pairs and the activations are extended.
// CHECK-LABEL: @integers(
// CHECK:      linalg.generic {{.*}} ins(%x, %{{.*}} : tensor<8x64xi8>, tensor<8x64x16xi8>)
// DOT-LABEL:  @integers(
// DOT:        linalg.generic {{.*}} ins(%x {{.*}} outs({{.*}} : tensor<8x64xi16>)
// DOT:        linalg.generic {{.*}} ins({{.*}} : tensor<8x64xi16>, tensor<8x32x16x2xi8>)
func.func @integers(%x: tensor<8x64xi8>, %w: tensor<64x128xi8> {memory.param}, %initial: tensor<8x128xi32>) -> tensor<8x128xi32> {
  %y = linalg.matmul ins(%x, %w : tensor<8x64xi8>, tensor<64x128xi8>) outs(%initial : tensor<8x128xi32>) -> tensor<8x128xi32>
  return %y : tensor<8x128xi32>
}

// Contiguous non-constant factors are unchanged, unless `pack_activations` is set.
// CHECK-LABEL: @activations(
// CHECK-NEXT: linalg.matmul ins(%x, %y
// CHECK-NEXT: return
// PACK-LABEL: @activations(
// PACK:       %[[PACKED:.*]] = linalg.generic {{.*}} ins(%y {{.*}} outs({{.*}} : tensor<64x512x16xf32>)
// PACK:       linalg.generic {{.*}} ins(%x, %[[PACKED]] :
func.func @activations(%x: tensor<512x512xf32>, %y: tensor<512x1024xf32>, %initial: tensor<512x1024xf32>) -> tensor<512x1024xf32> {
  %product = linalg.matmul ins(%x, %y : tensor<512x512xf32>, tensor<512x1024xf32>) outs(%initial : tensor<512x1024xf32>) -> tensor<512x1024xf32>
  return %product : tensor<512x1024xf32>
}
