"""Mistakes that the author of a pass could make, each with a program that it spoils."""

from faults.planting import Fault

FAULTS = []


def _create_recorder(module):
    def add(name, witness, old, new):
        FAULTS.append(Fault(name, module, old, new, witness))

    return add


fault = _create_recorder("passes.buffer.in_place.coalescing")
fault(
    "a later reader is overlooked", "read_again", "if is_read_later and any(", "if False and any("
)
fault(
    "the next op's read is overlooked",
    "read_again",
    "access.reads and write.time < access.time",
    "access.reads and write.time + 1 < access.time",
)
fault(
    "only the source is tested for overwriting",
    "read_again",
    " or self._clobbers(target, source, False)",
    "",
)
fault(
    "only the target is tested for overwriting",
    "saved",
    "self._clobbers(source, target, True) or ",
    "",
)
fault(
    "a second operand may walk another way",
    "read_both_ways",
    "return is_same_element and not access.writes",
    "return not access.writes",
)
fault(
    "a shifted operand counts as in step",
    "neighbours",
    "(access.index_pattern, access.box) == (\n"
    "        write.index_pattern,\n"
    "        write.box,\n"
    "    )",
    "access.index_pattern == write.index_pattern",
)
fault(
    "boxes that share one row count as apart",
    "overlapping_parts",
    "is_nonnegative(start - other_end) or is_nonnegative(other_start - end)",
    "is_nonnegative(start - other_end + 1) or is_nonnegative(other_start - end + 1)",
)
fault(
    "boxes that may be apart count as apart",
    "parts_that_may_overlap",
    "is_nonnegative = self.rewriter.is_nonnegative",
    "is_nonnegative = lambda gap: not self.rewriter.is_nonnegative(-gap - 1)",
)
fault(
    "a part of a part loses its own offset",
    "nested_parts",
    "tuple(a + b for a, b in zip(member_offsets, offsets))",
    "offsets",
)

fault = _create_recorder("passes.buffer.in_place")
fault(
    "a producer writes at the start of the pad",
    "bordered",
    "tuple(i + offset for i, offset in zip(expression.indices, offsets))",
    "expression.indices",
)
fault(
    "the offsets of a pad are swapped",
    "bordered",
    "for offset in group.members[expression.source]\n            )",
    "for offset in group.members[expression.source][::-1])",
)
fault(
    "an elementwise op is removed like a copy",
    "read_again",
    "        if is_copy:\n",
    "        if True:\n",
)
fault(
    "a joined buffer keeps the first member's size",
    "bordered",
    "if earliest.type != group.host.type or rewriter.sizes.infer_shape(earliest) != shape:",
    "if len(shape) != len(rewriter.sizes.infer_shape(earliest)):",
)
fault(
    "the return keeps a buffer that was replaced",
    "accumulated",
    "member.replace_all_uses_with(buffer)",
    "pass",
)

fault = _create_recorder("passes.buffer.steps")
fault(
    "a load in a body is no read",
    "gathered",
    "for gather in nest.gathers\n            ]",
    "for gather in ()]",
)
fault(
    "a return is no read",
    "returned_later",
    "_create_access(v, None, True, writes)",
    "_create_access(v, None, writes, writes)",
)
fault(
    "arguments are taken not to alias",
    "aliased_arguments",
    "return root if root in self.private else None",
    "return root",
)
fault(
    "a call is taken to change nothing",
    "input_changed_by_a_call",
    "return {self.get_alias_class(a.root) for a in step.accesses if a.writes} | (\n"
    "            {None} if opaque else set()\n"
    "        )",
    "return {self.get_alias_class(a.root) for a in step.accesses if a.writes and not opaque}",
)

fault = _create_recorder("passes.buffer.order")
fault(
    "a write may pass an earlier read",
    "overwritten_buffer",
    "*(readers.pop(key, ()) if access.writes else ()),",
    "",
)
fault(
    "a read may pass its write",
    "written_twice",
    "last_writer.get(key, unit_index),",
    "last_writer.get(key, unit_index) if access.writes else unit_index,",
)
fault(
    "two writes may be swapped",
    "written_twice",
    "last_writer.get(key, unit_index),",
    "last_writer.get(key, unit_index) if access.reads else unit_index,",
)
fault(
    "only the last reader is remembered",
    "two_readers",
    "readers.setdefault(key, []).append(unit_index)",
    "readers[key] = [unit_index]",
)
fault(
    "a fill and its sum are swapped",
    "branches",
    "for step in units[unit]]",
    "for step in reversed(units[unit])]",
)
fault(
    "ops move across a call",
    "around_a_call",
    "key=lambda pair: bool(pair[1].nest)",
    "key=lambda pair: pair[1].op.name != 'func.return'",
)
fault(
    "a view stays behind its user",
    "dynamic_branches",
    "if isinstance(o, Operation) and o in unplaced_ops]",
    "if isinstance(o, Operation) and o in unplaced_ops and o.name != 'memref.subview']",
)

fault = _create_recorder("passes.buffer.stream.legality")
fault(
    "a halo is one row short",
    "window",
    "return self.high - self.compute_low(tile)",
    "return np.maximum(0, self.high - self.compute_low(tile) - 1)",
)
fault(
    "a producer leads by one row too few",
    "window",
    "return -((tile_access.low - int(row)) // tile_access.stride)",
    "return -((tile_access.low - int(row)) // tile_access.stride) - 1",
)
fault(
    "a lead is rounded down",
    "spread",
    "return -((tile_access.low - int(row)) // tile_access.stride)",
    "return (int(row) - tile_access.low) // tile_access.stride",
)
fault(
    "a writer need not wait for earlier readers",
    "updated_behind_a_reader",
    "if step.accesses[n].writes or track.high_written > -inf",
    "if step.accesses[n].writes",
)
fault(
    "a buffer that is needed after the loop becomes a window",
    "window",
    "(last > end or track.axis is None",
    "(track.axis is None",
)
fault(
    "a link passes a skipped write",
    "input_changed_meanwhile",
    "self._written_before |= self.program.collect_written_alias_classes(step)",
    "pass",
)
fault(
    "a residual's older rows are not kept",
    "padded_residual",
    "track.lows[stride] = min(track.lows.get(stride, low), low)",
    "track.lows[stride] = low",
)
fault(
    "a tile cuts a panel of packed weights",
    "packed_weights",
    "lead + -lead % tiling.alignment",
    "lead",
)

fault = _create_recorder("passes.buffer.stream.tile_access")
fault(
    "a window's reach is one row short",
    "window",
    "span[0].constant, span[1].constant)",
    "span[0].constant, max(span[0].constant, span[1].constant - 1))",
)
fault(
    "any reduction is cut into tiles",
    "scanned",
    "nest.reductions if nest.accumulation else []",
    "nest.reductions[::-1]",
)

fault = _create_recorder("passes.buffer.stream.emission")
fault(
    "a window is one row short",
    "window",
    "ceil(self._get_rate(root)) + self._compute_halo_rows(root)\n        )",
    "max(1, ceil(self._get_rate(root)) + self._compute_halo_rows(root) - 1))",
)
fault(
    "the halo is not saved",
    "window",
    "self._save_halo(root, halos.get(root))",
    "pass",
)
fault(
    "the halo is saved from one row too early",
    "window",
    "self._slice_window(root, rate, halo)",
    "self._slice_window(root, rate - 1, halo)",
)
fault(
    "the halo is restored the wrong way",
    "window",
    "memref.CopyOp(\n"
    "                                halos[root],\n"
    "                                self._slice_window(root, 0, self._compute_halo_rows(root)),\n"
    "                            )",
    "memref.CopyOp(self._slice_window(root, 0, self._compute_halo_rows(root)), halos[root])",
)
fault(
    "the halo is saved before its last update",
    "padded_residual",
    "for link in links for access in link.tiling.step.accesses}",
    "for link in links[::-1] for access in link.tiling.step.accesses}",
)
fault(
    "the last partial tile is dropped",
    "unbounded",
    "self.algebra.ceil_divide(",
    "self.algebra.floor_divide(",
)
fault(
    "the loop has no prologue",
    "window",
    "first = Size.from_value(min(floor(-link.lead / self._get_tile(link)) for link in links))",
    "first = Size.from_value(0)",
)
fault(
    "the loop ends with its first link",
    "dynamic_window",
    "reduce(self.algebra.make_max, map(",
    "reduce(self.algebra.make_min, map(",
)
fault(
    "the last tile is not clamped",
    "unbounded",
    "self.algebra.make_min(\n"
    "            start + ceil(self._get_tile(link)), self._compute_loop_end(link)\n"
    "        )",
    "start + ceil(self._get_tile(link))",
)
fault(
    "an empty tile has no guard",
    "dynamic_window",
    "if not rewriter.is_nonnegative(high - low - 1):",
    "if False:",
)
fault(
    "the guard skips a tile of one row",
    "dynamic_window",
    "self._enter_if(low, high",
    "self._enter_if(low + 1, high",
)
fault(
    "a sum takes one row twice",
    "summed",
    "self.algebra.make_max(start, link.tiling.start)",
    "self.algebra.make_max(start - int(link.tiling.tiles_reduction), link.tiling.start)",
)
fault(
    "a window's rows are counted from zero",
    "strided_windows",
    " * rows + first_row",
    " * rows",
)

fault = _create_recorder("analysis.nests.expressions")
fault(
    "linalg.index does not move with the tile",
    "unbounded",
    "return IndexValue(expression.index.substitute(loops))",
    "return expression",
)

fault = _create_recorder("passes.buffer.stream.rematerialization")
fault(
    "a buffer is recomputed from a changed input",
    "needed_twice_of_a_changed_input",
    "return not any(\n        read & program.collect_written_alias_classes(step)",
    "return not any(False",
)
fault(
    "only a buffer's first writer is repeated",
    "needed_twice",
    "if when >= time or step.output_root is root:",
    "if when >= time or when == first:",
)

fault = _create_recorder("analysis.liveness.lifetimes")
fault(
    "a lifetime is one step short",
    "chain",
    "self._live_range_ends.get(buffer) or self.compute_last_use_end(buffer)\n        )",
    "(self._live_range_ends.get(buffer) or self.compute_last_use_end(buffer)) - 2)",
)
fault("a view keeps no buffer alive", "through_a_view", "self.aliases.add(behaviour.aliases)", "")
fault(
    "a yield keeps no buffer alive", "out_of_a_branch", "self.aliases.add(behaviour.forwards)", ""
)
fault("a transfer ends when it starts", "in_flight", "if behaviour.starts:", "if False:")
fault(
    "a buffer that a loop carries has one slot",
    "carried_by_a_loop",
    "if earliest is None or earliest >",
    "if True or earliest >",
)

fault = _create_recorder("analysis.liveness.timeline")
fault("a loop has no back edge", "read_in_a_loop", "end = scope.end\n", "pass\n")

fault = _create_recorder("passes.planning.static_plan_memory.sinking")
fault(
    "an allocation sinks into a loop",
    "kept_between_iterations",
    "return any(s.start > timeline.get_step(op) and",
    "return any(False and",
)

fault = _create_recorder("passes.planning.static_plan_memory.slots")
fault(
    "two buffers of one arm share a slot",
    "out_of_a_branch",
    "ranks.get((arm, key), 0) + 1",
    "1",
)
fault(
    "a slot is packed as half its size",
    "sizes_differ",
    "packing.Buffer(self.size,",
    "packing.Buffer(self.size // 2,",
)

fault = _create_recorder("passes.planning.requests")
fault(
    "a bound is taken as exclusive",
    "bounded_sizes",
    "[bound or 0 for bound in constant_bounds]",
    "[(bound or 1) - 1 for bound in constant_bounds]",
)
fault(
    "a dynamic size counts elements and not bytes",
    "unbounded_sizes",
    "return Size.from_product(shape) * element_bytes",
    "return Size.from_product(shape)",
)

fault = _create_recorder("passes.planning.static_plan_memory.offsets")
fault(
    "offsets go to the wrong buffers",
    "through_a_view",
    "zip(static, packed.offsets)",
    "zip(static, packed.offsets[::-1])",
)
fault(
    "the arena ends at its last offset",
    "chain",
    "size = Size.from_value(packed.height)",
    "size = Size.from_value(max(packed.offsets))",
)
fault(
    "neighbours in time share a band",
    "unbounded_sizes",
    "self.spans[index - 1][1] > lower:",
    "self.spans[index - 1][1] > lower + 3:",
)

fault = _create_recorder("passes.planning.static_plan_memory.pool")
fault("a reused storage does not grow", "pooled", "storage.size = size", "pass")
fault(
    "a storage is released too early",
    "pooled",
    "in_use[0][0] <= spans[request][0][0]:",
    "in_use[0][0] <= spans[request][0][0] + 2:",
)
