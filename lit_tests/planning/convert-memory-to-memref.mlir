// RUN: memplan-opt %s -p convert-memory-to-memref,convert-memory-to-memref | memplan-opt | filecheck %s
// RUN: memplan-opt %s -p 'convert-memory-to-memref{arena=global}' | filecheck %s --check-prefix GLOBAL
// RUN: memplan-opt %s -p 'convert-memory-to-memref{arena=argument}' | filecheck %s --check-prefix ARGUMENT
// RUN: memplan-opt %s -p 'convert-memory-to-memref{arena=address}' | filecheck %s --check-prefix ADDRESS
// RUN: memplan-opt %s -p 'convert-memory-to-memref{markers=true}' | filecheck %s --check-prefix MARKERS

func.func private @use(memref<8xf32, 1>)

func.func @planned() {
  %arena = memory.alloc_storage(128) {scope = "1", memory.arena, memory.base = 4096}
  %a = memory.alloc_tensor %arena[64] : memref<8xf32, 1>
  memory.kill_object %arena : !memory.storage
  func.call @use(%a) : (memref<8xf32, 1>) -> ()
  memory.kill_object %a : memref<8xf32, 1>
  return
}
// CHECK-LABEL: @planned(
// CHECK-NEXT: %arena = memref.alloc() {{.*}}memory.arena{{.*}} : memref<128xi8, 1 : i64>
// CHECK-NEXT: %[[AT:.*]] = arith.constant 64 : index
// CHECK-NEXT: %a = memref.view %arena[%[[AT]]][] {memory.offset = 64 : i64}
// CHECK-NEXT: func.call @use(%a)
// CHECK-NEXT: memref.dealloc %arena
// CHECK-NEXT: func.return

// GLOBAL: memref.global{{.*}}planned_arena
// GLOBAL: %arena = memref.get_global @planned_arena : memref<128xi8, 1 : i64>
// GLOBAL: func.call @use(%a)
// GLOBAL-NEXT: func.return

// ARGUMENT: @planned(%arena: memref<128xi8, 1 : i64> {memory.arena})
// ARGUMENT: func.call @use(%a)
// ARGUMENT-NEXT: func.return

// ADDRESS: %[[BASE:.*]] = arith.constant 4096 : i64
// ADDRESS: llvm.inttoptr %[[BASE]] : i64 to !llvm.ptr<1>
// ADDRESS: %arena = builtin.unrealized_conversion_cast {{.*}} to memref<128xi8, 1 : i64>

// MARKERS: func.call @use(%a)
// MARKERS-NEXT: memory.kill_object %a
// MARKERS-NEXT: memref.dealloc %arena

// A storage that backs a single tensor is replaced by an allocation of that tensor.
func.func @alone() {
  %s = memory.alloc_storage(32) {scope = "1"}
  %a = memory.alloc_tensor %s[0] : memref<8xf32, 1>
  memory.kill_object %s : !memory.storage
  func.call @use(%a) : (memref<8xf32, 1>) -> ()
  memory.kill_object %a : memref<8xf32, 1>
  return
}
// CHECK-LABEL: @alone(
// CHECK-NEXT: %a = memref.alloc() {{.*}} : memref<8xf32, 1 : i64>
// CHECK-NEXT: func.call @use(%a)
// CHECK-NEXT: memref.dealloc %a

// %r may be either buffer, so scf.if also yields its reference-counted owner.
func.func @counted(%c: i1, %x: memref<8xf32>) {
  %r = scf.if %c -> memref<8xf32> {
    %s = memory.alloc_storage(32)
    %a = memory.alloc_tensor %s[0] : memref<8xf32>
    memory.kill_object %s : !memory.storage
    scf.yield %a : memref<8xf32>
  } else {
    scf.yield %x : memref<8xf32>
  }
  memory.kill_object %r : memref<8xf32>
  return
}
// CHECK-LABEL: @counted(
// CHECK:      %r, %[[OWNER:.*]] = scf.if %c -> (memref<8xf32>, memref<?xi8>)
// CHECK:      %[[DROP:.*]] = arith.constant -1 : i64
// CHECK-NEXT: func.call @add_references(%[[OWNER]], %[[DROP]])
// CHECK-LABEL: func.func private @add_references(
// CHECK:      "memref.atomic_rmw"{{.*}}kind = 1 : i64
// CHECK:      memref.dealloc %owner
