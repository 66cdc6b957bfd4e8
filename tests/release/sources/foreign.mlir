// Another compiler's op and addresses: it can be checked, but not run.
!Tile = memref<64xi8, "L1">
func.func @main(%in: !Tile, %out: !Tile) {
  %a = memref.alloc() : !Tile
  "vendor.step"(%in, %a) : (!Tile, !Tile) -> ()
  "vendor.step"(%a, %out) : (!Tile, !Tile) -> ()
  return
}
