memref.global "private" constant @table : memref<2xf32> = dense<[1.0, 2.0]> {alignment = 64 : i64}
memref.global @state : memref<4xi32, 1> = uninitialized
memref.global "private" @outside : memref<f32>
memref.global "public" constant @flags : memref<3xi1> = dense<true> {note}
func.func @allocations(%n: index, %x: f32, %i: i64) {
  %0 = memref.alloc(%n) {alignment = 64 : i64, size} : memref<?xf32>
  %1 = memref.alloc()[%n] : memref<4xf32, strided<[1], offset: ?>, 2>
  %2 = memref.alloca() {alignment = 16} : memref<i64>
  %3 = memref.get_global @table : memref<2xf32>
  %4 = memref.realloc %0(%n) {alignment = 8} : memref<?xf32> to memref<?xf32>
  %5 = memref.load %3[%n] : memref<2xf32>
  memref.store %x, %4[%n] : memref<?xf32>
  %6 = memref.atomic_rmw addi %i, %2[] : (i64, memref<i64>) -> i64
  %7 = memref.atomic_rmw maxnumf %x, %4[%n] : (f32, memref<?xf32>) -> f32
  memref.prefetch %4[%n], read, locality<3>, data : memref<?xf32>
  memref.copy %3, %4 : memref<2xf32> to memref<?xf32>
  %8 = memref.alloca_scope -> (f32) {
    memref.alloca_scope.return %x : f32
  }
  %9 = memref.assume_alignment %4, 16 : memref<?xf32>
  %10 = memref.alloc() : memref<2xvector<4xf32>, "scratch">
  memref.dealloc %4 : memref<?xf32>
  return
}
// -----
func.func @hints(%a: memref<4xf32>, %n: index) {
  %0 = "memref.load"(%a, %n) <{alignment = 16 : i64, nontemporal = true}> : (memref<4xf32>, index) -> f32
  "memref.store"(%0, %a, %n) <{alignment = 16 : i64, nontemporal = true}> : (f32, memref<4xf32>, index) -> ()
  return
}
// -----
func.func @views(%a: memref<4x6xf32>, %bytes: memref<128xi8>, %n: index, %shape: memref<1xindex>) {
  %0 = memref.cast %a : memref<4x6xf32> to memref<?x?xf32, strided<[?, 1], offset: ?>>
  %1 = memref.cast %a : memref<4x6xf32> to memref<*xf32>
  %2 = memref.memory_space_cast %a : memref<4x6xf32> to memref<4x6xf32, 3>
  %3 = memref.subview %a[1, 2] [1, 2] [1, 2] : memref<4x6xf32> to memref<2xf32, strided<[2], offset: 8>>
  %4 = memref.subview %0[%n, 0] [%n, 3] [1, 1] : memref<?x?xf32, strided<[?, 1], offset: ?>> to memref<?x3xf32, strided<[?, 1], offset: ?>>
  %5 = memref.view %bytes[%n][%n] : memref<128xi8> to memref<?x2xf32>
  %6 = memref.reinterpret_cast %a to offset: [2], sizes: [%n, 2], strides: [4, 1] : memref<4x6xf32> to memref<?x2xf32, strided<[4, 1], offset: 2>>
  %7 = memref.reinterpret_cast %1 to offset: [0], sizes: [], strides: [] : memref<*xf32> to memref<f32>
  %8 = memref.collapse_shape %a [[0, 1]] : memref<4x6xf32> into memref<24xf32>
  %9 = memref.expand_shape %5 [[0, 1], [2]] output_shape [%n, 2, 2] : memref<?x2xf32> into memref<?x2x2xf32>
  %10 = memref.expand_shape %7 [] output_shape [1] : memref<f32> into memref<1xf32>
  %11 = memref.reshape %a(%shape) : (memref<4x6xf32>, memref<1xindex>) -> memref<24xf32>
  %12 = memref.transpose %a (i, j) -> (j, i) : memref<4x6xf32> to memref<6x4xf32, strided<[1, 6]>>
  %base, %offset, %sizes:2, %strides:2 = memref.extract_strided_metadata %a : memref<4x6xf32> -> memref<f32>, index, index, index, index, index
  %13 = memref.extract_aligned_pointer_as_index %a : memref<4x6xf32> -> index
  %14 = memref.rank %1 : memref<*xf32>
  %15 = memref.dim {note} %0, %sizes#1 : memref<?x?xf32, strided<[?, 1], offset: ?>>
  %16 = memref.cast %a : memref<4x6xf32> to memref<4x6xf32, affine_map<(i, j)[s] -> (i * s + j)>>
  return
}
// -----
func.func @transfers(%a: memref<4x6xf32>, %b: memref<8xf32, 1>, %tag: memref<1xi32>, %n: index) {
  memref.dma_start %a[%n, %n], %b[%n], %n, %tag[%n] : memref<4x6xf32>, memref<8xf32, 1>, memref<1xi32>
  memref.dma_start %a[%n, %n], %a[%n, %n], %n, %tag[%n], %n, %n : memref<4x6xf32>, memref<4x6xf32>, memref<1xi32>
  memref.dma_wait %tag[%n], %n : memref<1xi32>
  return
}
// -----
func.func @ownership(%a: memref<4xf32>, %b: memref<?xf32>, %c: i1) {
  %0 = bufferization.dealloc (%a, %b : memref<4xf32>, memref<?xf32>) if (%c, %c) retain (%b : memref<?xf32>)
  bufferization.dealloc (%a : memref<4xf32>) if (%c)
  %1 = bufferization.clone %a : memref<4xf32> to memref<4xf32>
  %2 = bufferization.to_tensor %a restrict : memref<4xf32> to tensor<4xf32>
  %3 = bufferization.to_buffer %2 read_only : tensor<4xf32> to memref<4xf32>
  return
}
