"""Programs that a pass can optimize, and that a faulty pass can miscompile.

Each registered function emits one program into the `Buffers` builder `p`, and returns the program's
results. The function's name is the program's key, which catalogue.py refers to.
"""

from support.buffer_programs import Buffer, BufferProgramBuilder

from memplan.passes import InPlace, Order, StaticPlanMemory, Stream

PROGRAMS = {}
"""Maps a program's name to its pass and a function that builds the program."""

IN_PLACE, ORDER, STREAM = InPlace(), Order(), Stream(memory_limit=1500)
ARENA, POOL = StaticPlanMemory(), StaticPlanMemory(strategy="pool")


def register_program(module_pass, **options):
    """Returns a decorator that adds a program for `module_pass` to `PROGRAMS`.

    `options` are passed to `Buffers`.
    """

    def register(emit_body):
        PROGRAMS[emit_body.__name__] = (
            module_pass,
            lambda: (p := BufferProgramBuilder(**options)).build_program(*emit_body(p)),
        )
        return emit_body

    return register


@register_program(IN_PLACE)
def read_again(p):
    """Reads a buffer again after an elementwise op that could overwrite it."""
    a = p.emit_generic("sin", p.add_input(4, 4))
    return [p.emit_generic("sub", p.emit_generic("cos", a), a)]


@register_program(IN_PLACE)
def transposed(p):
    """Reads an operand through a transposed indexing map."""
    a = p.emit_generic("sin", p.add_input(4, 4))
    return [p.emit_generic("cos", a, maps="j i; i j")]


@register_program(IN_PLACE)
def read_both_ways(p):
    """Reads one buffer through both the identity and the transposed indexing map."""
    a = p.emit_generic("sin", p.add_input(4, 4))
    return [p.emit_generic("sub", a, a, maps="i j; j i; i j")]


@register_program(IN_PLACE)
def neighbours(p):
    """Subtracts two overlapping subviews that are offset by one element."""
    a, b = p.emit_generic("sin", p.add_input(8)), p.alloc(8)
    p.emit_generic(
        "sub",
        p.emit_subview(a, [1], [7]),
        p.emit_subview(a, [0], [7]),
        out=p.emit_subview(b, [1], [7]),
    )
    return [p.emit_generic("cos", p.emit_subview(b, [1], [7]))]


@register_program(IN_PLACE)
def first_row(p):
    """Reads a buffer both elementwise and through a collapsed view."""
    a = p.emit_generic("sin", p.add_input(4, 4))
    return [p.emit_generic("sub", a, p.reshape(a, [[0, 1]], 16), maps="i j; j*2; i j")]


@register_program(IN_PLACE)
def saved(p):
    """Copies a buffer, updates the original, then reads both."""
    a = p.emit_generic("sin", p.add_input(6))
    old = p.copy(a, p.alloc(6))
    p.emit_generic("bump", out=a)
    return [p.emit_generic("sub", a, old)]


@register_program(IN_PLACE)
def two_results(p):
    """Returns both the input and the output of an elementwise op."""
    a = p.emit_generic("sin", p.add_input(6))
    return [a, p.emit_generic("cos", a)]


@register_program(IN_PLACE)
def padded(p):
    """Copies a buffer into the interior of a larger buffer that is filled entirely."""
    a = p.emit_generic("cos", p.emit_generic("sin", p.add_input(6, 7)))
    combined = p.fill(p.alloc(8, 9), 2.0)
    p.copy(a, p.emit_subview(combined, [1, 2], [6, 7]))
    return [combined]


@register_program(IN_PLACE)
def bordered(p):
    """Copies a buffer into the interior of a larger buffer of which only the border is filled."""
    a, combined = p.emit_generic("cos", p.emit_generic("sin", p.add_input(6, 7))), p.alloc(8, 9)
    for offsets, shape in ([0, 0], [1, 9]), ([7, 0], [1, 9]), ([1, 0], [6, 2]):
        p.fill(p.emit_subview(combined, offsets, shape), 2.0)
    p.copy(a, p.emit_subview(combined, [1, 2], [6, 7]))
    return [combined]


@register_program(IN_PLACE)
def overlapping_parts(p):
    """Copies two buffers into subviews that share one element."""
    x, combined = p.add_input(5), p.alloc(9)
    a, b = p.emit_generic("sin", x), p.emit_generic("cos", x)
    p.copy(b, p.emit_subview(combined, [4], [5]))
    p.copy(a, p.emit_subview(combined, [0], [5]))
    return [combined]


@register_program(IN_PLACE)
def nested_parts(p):
    """Concatenates two buffers, then copies the result into a third."""
    x, inner, outer = p.add_input(4), p.alloc(8), p.alloc(12)
    p.copy(p.emit_generic("sin", x), p.emit_subview(inner, [0], [4]))
    p.copy(p.emit_generic("cos", x), p.emit_subview(inner, [4], [4]))
    p.copy(inner, p.emit_subview(outer, [3], [8]))
    p.fill(p.emit_subview(outer, [0], [3]), 1.0)
    p.fill(p.emit_subview(outer, [11], [1]), 3.0)
    return [outer]


@register_program(IN_PLACE, lengths=(1, 2, 9), bound=9)
def dynamic_parts(p):
    """Concatenates two buffers along a dynamic dimension."""
    x = p.add_input("n", 3)
    a, b, combined = p.emit_generic("sin", x), p.emit_generic("cos", x), p.alloc("2 * n", 3)
    p.copy(a, p.emit_subview(combined, [0, 0], ["n", 3]))
    p.copy(b, p.emit_subview(combined, ["n", 0], ["n", 3]))
    return [combined]


@register_program(IN_PLACE, lengths=(2, 5, 9), bound=9)
def parts_that_may_overlap(p):
    """Copies into two subviews that overlap only for some values of the dynamic size."""
    x, y, combined = p.add_input("n"), p.add_input(4), p.alloc("n + 9")
    a, b = p.emit_generic("sin", x), p.emit_generic("cos", y)
    p.fill(p.emit_subview(combined, [7], ["n + 2"]))
    p.fill(p.emit_subview(combined, [0], [3]))
    p.copy(b, p.emit_subview(combined, [3], [4]))
    p.copy(a, p.emit_subview(combined, [0], ["n"]))
    return [combined]


@register_program(IN_PLACE)
def gathered(p):
    """Loads from an op's own input in reverse order inside the op's body."""
    a = p.emit_generic("sin", p.add_input(6))
    body = f"""%i = linalg.index 0 : index
        %last = arith.constant 5 : index
        %j = arith.subi %last, %i : index
        %far = memref.load {a.name}[%j] : {a.type}
        %r = arith.subf %a, %far : f32"""
    return [p.emit_generic("sub", p.emit_generic(body, a), p.add_input(6))]


@register_program(IN_PLACE)
def called(p):
    """Passes a buffer to a call that updates it, after an elementwise op has read it."""
    a = p.emit_generic("sin", p.add_input(6))
    b = p.emit_generic("cos", a)
    p.call(lambda argument: p.emit_generic("bump", out=argument), a)
    return [p.emit_generic("sin", b)]


@register_program(IN_PLACE)
def accumulated(p):
    """Accumulates one buffer into another that already has values."""
    x = p.add_input(4, 4)
    a, accumulator = p.emit_generic("sin", x), p.emit_generic("cos", x)
    p.emit_generic("sum", a, out=accumulator)
    return [p.emit_generic("sin", accumulator)]


@register_program(IN_PLACE)
def returned_later(p):
    """Returns a buffer that an elementwise op could overwrite."""
    a = p.emit_generic("sin", p.add_input(6))
    b = p.emit_generic("cos", a)
    p.emit_generic("copy", b, out=p.add_input(6))
    return [a]


@register_program(IN_PLACE)
def inside_a_loop(p):
    """Reads, in every iteration of a loop, a buffer that is computed before the loop."""
    x, y = p.add_input(6), p.add_input(6)
    a = p.emit_generic("sin", x)
    with p.enter_loop(3):
        p.emit_generic("sub", p.emit_generic("cos", p.emit_generic("sub", a, y)), x, out=y)
    return []


def _emit_branches(p, x, y):
    """Emits two independent ops on `x` and `y`, whose results are live together in source order."""
    return p.emit_generic("sin", x), p.emit_generic("cos", y)


@register_program(ORDER)
def branches(p):
    """Reduces two independent buffers, so that reordering lowers the peak."""
    a, b = _emit_branches(p, x := p.add_input(9, 9), x)
    return [p.sum_rows(a), p.sum_rows(b)]


@register_program(ORDER)
def overwritten_input(p):
    """Overwrites an input after two independent ops have read it."""
    x, accumulator = p.add_input(9, 9), p.add_input(9)
    a, b = _emit_branches(p, x, x)
    p.emit_generic("sum", a, out=accumulator, maps="i j; i")
    p.emit_generic("copy", accumulator, out=x, maps="i; i j")
    return [p.sum_rows(b)]


@register_program(ORDER)
def overwritten_buffer(p):
    """Overwrites a temporary buffer after two independent ops have read it."""
    row = p.emit_generic("sin", p.add_input(9))
    a = p.emit_generic("sin", row, out=p.alloc(9, 9), maps="j; i j")
    b = p.emit_generic("cos", row, out=p.alloc(9, 9), maps="j; i j")
    p.emit_generic("sum", a, out=row, maps="i j; i")
    return [p.emit_generic("sub", p.sum_rows(b), row)]


@register_program(ORDER)
def written_twice(p):
    """Writes one result buffer from each of two independent branches."""
    x, accumulator = p.add_input(9, 9), p.alloc(9)
    a, b = _emit_branches(p, x, x)
    c = p.emit_generic("sub", b, x)
    p.emit_generic("copy", c, out=accumulator, maps="i 0; i")
    first = p.sum_rows(c)
    p.emit_generic("copy", a, out=accumulator, maps="i 1; i")
    return [accumulator, first]


@register_program(ORDER)
def aliased_arguments(p):
    """Overwrites an input through an alias that `arith.select` produces."""
    x = p.add_input(9, 9)
    true = p.emit_value("arith.constant true")
    same = Buffer(p.emit_value(f"arith.select {true}, {x.name}, {x}"), x.shape)
    a, b = _emit_branches(p, x, x)
    p.emit_generic("copy", a, out=same)
    return [p.sum_rows(b)]


@register_program(ORDER)
def around_a_call(p):
    """Reads a global before and after a call that updates it."""
    p.declarations.append('memref.global "private" @state : memref<9x9xf32> = dense<1.0>')
    a = p.emit_generic("sin", state := _emit_get_global(p))
    p.call(lambda: p.emit_generic("bump", out=_emit_get_global(p)))
    return [
        p.sum_rows(
            p.emit_generic(
                "sub", a, p.sum_rows(p.emit_generic("cos", state)), out=a, maps="i j; i; i j"
            )
        )
    ]


def _emit_get_global(p):
    return Buffer(p.emit_value("memref.get_global @state : memref<9x9xf32>"), (9, 9))


@register_program(ORDER)
def two_readers(p):
    """Overwrites a buffer that two ops have read, then reads it again."""
    row = p.emit_generic("sin", p.add_input(9))
    a, b = (p.emit_generic(body, row, out=p.alloc(9, 9), maps="j; i j") for body in ("sin", "cos"))
    p.emit_generic("sum", b, out=row, maps="i j; i")
    return [p.emit_generic("dot", a, row, out=p.fill(p.alloc(9)), maps="i j; j; i")]


@register_program(ORDER, lengths=(1, 7))
def dynamic_branches(p):
    """Reduces subviews of two independent, dynamically sized buffers."""
    a, b = _emit_branches(p, x := p.add_input("n", 9), x)
    return [
        p.sum_rows(p.emit_subview(a, [0, 1], ["n", 8])),
        p.sum_rows(p.emit_subview(b, [0, 2], ["n", 7])),
    ]


def _emit_convolution(p, a, weights, rows, step=1):
    """Emits a convolution of `a` along axis 0, with `rows` output rows and the stride `step`."""
    out = p.fill(p.alloc(rows, a.shape[1]))
    return p.emit_generic("dot", a, weights, out=out, maps=f"i*{step}+k j; k j; i j")


@register_program(STREAM)
def window(p):
    """Convolves a computed buffer with a three-row window."""
    return [
        p.sum_rows(
            _emit_convolution(
                p, p.emit_generic("ramp", p.add_input(43, 16)), p.add_input(3, 16), 41
            )
        )
    ]


@register_program(STREAM)
def strided_windows(p):
    """Chains a convolution of stride 2 and a convolution of stride 1."""
    weights = p.add_input(3, 16)
    a = _emit_convolution(p, p.emit_generic("sin", p.add_input(47, 16)), weights, 23, step=2)
    return [p.sum_rows(_emit_convolution(p, p.emit_generic("cos", a), weights, 21))]


@register_program(STREAM)
def padded_residual(p):
    """Convolves a padded buffer, with a residual connection around the convolution."""
    a, combined = p.emit_generic("sin", p.add_input(37, 16)), p.alloc(39, 16)
    p.fill(p.emit_subview(combined, [0, 0], [1, 16]), 2.0)
    p.fill(p.emit_subview(combined, [38, 0], [1, 16]), 3.0)
    p.emit_generic("cos", a, out=p.emit_subview(combined, [1, 0], [37, 16]))
    return [
        p.sum_rows(p.emit_generic("sub", _emit_convolution(p, combined, p.add_input(3, 16), 37), a))
    ]


@register_program(STREAM)
def updated_behind_a_reader(p):
    """Updates a buffer in place after a convolution has read it."""
    a = p.emit_generic("sin", p.add_input(42, 16))
    b = _emit_convolution(p, a, p.add_input(3, 16), 40)
    p.emit_generic("bump", out=a)
    return [p.sum_rows(p.emit_generic("sub", b, p.emit_subview(a, [2, 0], [40, 16])))]


@register_program(STREAM)
def spread(p):
    """Convolves a buffer of zeros in which every second row is overwritten."""
    zeros = p.fill(p.alloc(41, 16))
    p.emit_generic("sin", p.add_input(20, 16), out=p.emit_subview(zeros, [1, 0], [20, 16], [2, 1]))
    return [p.sum_rows(_emit_convolution(p, zeros, p.add_input(3, 16), 39))]


@register_program(STREAM)
def summed(p):
    """Reduces a buffer to a scalar, from a nonzero initial value."""
    a = p.emit_generic("sin", p.add_input(50, 16))
    return [p.emit_generic("sum", a, out=p.fill(p.alloc(), 1.0), maps="i j;")]


@register_program(STREAM)
def scanned(p):
    """Reduces a buffer with a body that depends on the iteration order."""
    a = p.emit_generic("sin", p.add_input(2, 500))
    return [p.emit_generic("decay", a, out=p.fill(p.alloc()), maps="i j;")]


@register_program(STREAM)
def kept(p):
    """Returns an intermediate buffer of a streamable chain."""
    a = p.emit_generic("sin", p.add_input(40, 2))
    wide = p.emit_generic("cos", a, out=p.alloc(40, 32), maps="i 0; i j")
    return [p.sum_rows(wide), a]


@register_program(STREAM)
def mirrored(p):
    """Reads an intermediate buffer through both the identity and the transposed indexing map."""
    a = p.emit_generic("sin", p.add_input(24, 24))
    return [p.sum_rows(p.emit_generic("sub", a, a, maps="i j; j i; i j"))]


@register_program(STREAM)
def input_changed_meanwhile(p):
    """Updates an input between the op that reads it and that op's consumer."""
    x = p.add_input(40, 16)
    a = p.emit_generic("sin", x)
    p.emit_generic("bump", out=x)
    return [p.sum_rows(p.emit_generic("cos", a))]


@register_program(STREAM)
def input_changed_by_a_call(p):
    """Updates an input in a call between the op that reads it and that op's consumer."""
    x = p.add_input(40, 16)
    a = p.emit_generic("sin", x)
    p.call(lambda argument: p.emit_generic("bump", out=argument), x)
    return [p.sum_rows(p.emit_generic("cos", a))]


@register_program(Stream(memory_limit=700))
def packed_weights(p):
    """Reads packed weights through `floordiv` and `mod`, then reads overlapping subviews."""
    x, weights = p.add_input(6, 5), p.add_input(12, 5, 4)
    a = p.emit_generic("copy", p.add_input(48), out=p.alloc(48, 6), maps="i; i j")
    p.emit_generic("dot", x, weights, out=a, maps="j k; i_floordiv_4 k i_mod_4; i j")
    return [
        p.sum_rows(
            p.emit_generic(
                "sub", p.emit_subview(a, [1, 0], [47, 6]), p.emit_subview(a, [0, 0], [47, 6])
            )
        )
    ]


@register_program(STREAM)
def needed_twice(p):
    """Reads a buffer again after reducing it, so that streaming must rematerialize it."""
    x = p.add_input(30)
    a = p.emit_generic("sub", x, p.add_input(20), out=p.alloc(30, 20), maps="i; j; i j")
    p.emit_generic("bump", out=a)
    total = p.emit_generic("sum", a, out=p.fill(p.alloc()), maps="i j;")
    return [p.sum_rows(p.emit_generic("sub", a, total, maps="i j;; i j"))]


@register_program(STREAM)
def needed_twice_of_a_changed_input(p):
    """Reads a buffer again after reducing it and overwriting the input it was computed from."""
    x = p.emit_generic("sin", p.add_input(30))
    a = p.emit_generic("sub", x, p.add_input(20), out=p.alloc(30, 20), maps="i; j; i j")
    total = p.emit_generic("sum", a, out=p.fill(p.alloc()), maps="i j;")
    p.emit_generic("sum", total, out=x, maps="; i")
    return [p.sum_rows(p.emit_generic("sub", a, total, maps="i j;; i j")), x]


@register_program(STREAM, lengths=(1, 2, 5, 16, 37, 200))
def unbounded(p):
    """Reduces an elementwise chain whose row count has no upper bound."""
    return [p.sum_rows(p.emit_generic("cos", p.emit_generic("ramp", p.add_input("n", 16))))]


@register_program(STREAM, lengths=(1, 2, 3, 8, 37, 60), bound=60)
def dynamic_window(p):
    """Convolves a padded buffer whose row count is dynamic."""
    x, combined = p.add_input("n", 16), p.alloc("n + 2", 16)
    p.fill(p.emit_subview(combined, [0, 0], [1, 16]), 2.0)
    p.fill(p.emit_subview(combined, ["n + 1", 0], [1, 16]), 3.0)
    p.emit_generic("sin", x, out=p.emit_subview(combined, [1, 0], ["n", 16]))
    return [p.sum_rows(_emit_convolution(p, combined, p.add_input(3, 16), "n"))]


def _emit_matmul_chain(p, x):
    """Emits three matmuls from `x`, each with a transpose. No op can overwrite its input."""
    for _ in range(3):
        x = p.emit_generic(
            "dot", x, x, out=p.fill(p.alloc(x.shape[0], x.shape[0])), maps="i k; j k; i j"
        )
        x = p.emit_generic("sin", x, maps="j i; i j")
    return x


@register_program(ARENA)
def chain(p):
    """Chains matmuls whose intermediate buffers can share arena bytes."""
    return [p.sum_rows(_emit_matmul_chain(p, p.add_input(8, 8)))]


@register_program(ARENA)
def sizes_differ(p):
    """Keeps a small and a large buffer live at once."""
    small, large = (
        p.emit_generic("sin", p.add_input(16)),
        p.emit_generic("cos", p.add_input(16, 16)),
    )
    return [p.emit_generic("sub", p.sum_rows(large), small)]


@register_program(ARENA)
def through_a_view(p):
    """Keeps a buffer live only through a subview."""
    x = p.add_input(8, 8)
    view = p.emit_subview(p.emit_generic("sin", x), [0, 0], [8, 4])
    first = p.sum_rows(view)
    return [first, p.sum_rows(_emit_matmul_chain(p, x)), p.sum_rows(p.emit_generic("cos", view))]


@register_program(ARENA)
def read_in_a_loop(p):
    """Reads, in every iteration of a loop, a buffer that is computed before the loop."""
    x, y = p.add_input(8, 8), p.add_input(8, 8)
    a = p.emit_generic("sin", x)
    with p.enter_loop(3):
        p.emit_generic("sub", a, y, out=y)
        p.emit_generic("sub", p.emit_generic("cos", y), x, out=y)
    return []


@register_program(ARENA)
def kept_between_iterations(p):
    """Writes a buffer in the first iteration of a loop, and reads it in all iterations."""
    x, y = p.add_input(8, 8), p.add_input(8, 8)
    state = p.alloc(8, 8)
    with p.enter_loop(3) as induction_variable:
        with p.enter_branch(
            p.emit_value(f"arith.cmpi eq, {induction_variable}, {p.emit_index(0)} : index")
        ):
            p.emit_generic("sin", x, out=state)
        p.emit_generic("sub", state, y, out=y)
        p.emit_generic("sub", p.emit_generic("cos", y), x, out=y)
    return []


@register_program(ARENA)
def out_of_a_branch(p):
    """Yields buffers from both branches of an `scf.if`, and reads them after other allocations."""
    x = p.add_input(8, 8)
    true, both = p.emit_value("arith.constant true"), f"{x.type}, {x.type}"
    p.lines.append(f"%left, %right = scf.if {true} -> ({both}) {{")
    for body, end in ("sin", "} else {"), ("cos", "}"):
        first, second = p.emit_generic(body, x), p.emit_generic("copy", x, maps="j i; i j")
        p.lines += [f"scf.yield {first.name}, {second.name} : {both}", end]
    other = p.sum_rows(_emit_matmul_chain(p, x))
    return [other, p.emit_generic("sub", Buffer("%left", x.shape), Buffer("%right", x.shape))]


@register_program(ARENA)
def carried_by_a_loop(p):
    """Carries a new buffer through the `iter_args` of each iteration of an `scf.for`."""
    x = p.add_input(8, 8)
    first, (zero, three, one) = p.emit_generic("sin", x), map(p.emit_index, (0, 3, 1))
    bounds = f"{zero} to {three} step {one} iter_args(%last = {first.name})"
    p.lines.append(f"%end = scf.for %i = {bounds} -> ({x.type}) {{")
    last = Buffer("%last", x.shape)
    new = p.emit_generic("dot", last, x, out=p.fill(p.alloc(8, 8)), maps="i k; k j; i j")
    p.lines += [f"scf.yield {new}", "}"]
    return [p.sum_rows(Buffer("%end", x.shape))]


@register_program(ARENA)
def in_a_callee(p):
    """Keeps a buffer live across a call whose callee allocates."""
    x = p.add_input(8, 8)
    a = p.emit_generic("sin", x)
    p.call(lambda argument: p.copy(_emit_matmul_chain(p, argument), argument), x)
    return [p.emit_generic("sub", a, x)]


@register_program(ARENA)
def in_flight(p):
    """Allocates buffers while a DMA transfer is in flight."""
    x = p.add_input(8, 8)
    a, b = p.emit_generic("sin", x), p.alloc(8, 8)
    tag = p.emit_value("memref.alloca() : memref<1xi32>")
    zero, count = p.emit_index(0), p.emit_index(64)
    dma_operands = f"{a.name}[{zero}, {zero}], {b.name}[{zero}, {zero}], {count}, {tag}[{zero}]"
    p.lines.append(f"memref.dma_start {dma_operands} : {a.type}, {b.type}, memref<1xi32>")
    other = p.sum_rows(_emit_matmul_chain(p, x))
    p.lines.append(f"memref.dma_wait {tag}[{zero}], {count} : memref<1xi32>")
    return [other, p.sum_rows(b)]


@register_program(ARENA, lengths=(1, 17), bound=17)
def bounded_sizes(p):
    """Keeps two dynamically sized buffers with an upper bound live at once."""
    a, b = _emit_branches(p, x := p.add_input("n", 16), x)
    return [p.emit_generic("sub", a, b)]


@register_program(ARENA, lengths=(1, 40))
def unbounded_sizes(p):
    """Allocates buffers whose sizes are quadratic in an unbounded dimension."""
    x = p.add_input("n", 8)
    a = p.emit_generic("dot", x, x, out=p.fill(p.alloc("n", "n")), maps="i k; j k; i j")
    return [p.sum_rows(p.emit_generic("sub", a, a, maps="i j; j i; i j"))]


@register_program(POOL)
def pooled(p):
    """Keeps a small buffer live across a chain of matmuls, for the pool strategy."""
    accumulator = p.sum_rows(p.emit_generic("sin", p.add_input(8, 4)))
    return [
        p.emit_generic("sub", accumulator, p.sum_rows(_emit_matmul_chain(p, p.add_input(8, 8))))
    ]
