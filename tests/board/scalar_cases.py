"""One program that applies every scalar op to edge-case operands of every type."""

import itertools
import re
from dataclasses import dataclass

import numpy as np

FLOATS = ("f16", "f32", "f64")
INTEGERS = ("i1", "i8", "i16", "i32", "i64")

EXACT_UNARY = (
    "arith.negf arith.flush_denormals math.absf math.ceil "
    "math.floor math.round math.roundeven math.trunc math.sqrt"
)
ROUNDED_UNARY = (
    "rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan "
    "asin acos atan sinh cosh tanh asinh acosh atanh cbrt erf erfc"
)
EXACT_BINARY = (
    "arith.addf arith.subf arith.mulf arith.divf "
    "arith.remf arith.minimumf arith.maximumf math.copysign"
)
INTEGER_BINARY = "addi subi muli andi ori xori minsi maxsi minui maxui shli shrsi shrui"
DIVISIONS = "divsi divui remsi remui floordivsi ceildivsi ceildivui"
COMBINERS = {
    "f": "addf mulf minimumf maximumf minnumf maxnumf",
    "i": "addi muli andi ori xori minsi maxsi minui maxui",
}
CASES_PER_LOOP = 30
"""LLVM compiles slowly both with many loops and with long ones."""
MATRIX_SIZE = 19
"""The size of the reduced square matrix: longer than a vector, and not a multiple of one."""


@dataclass(frozen=True)
class Case:
    """A scalar computation, its result type, and the tolerance of its comparison."""

    code: str
    """Statements that define %r from %a and %b."""
    result: str
    ulps: int = 0
    signed_zero: bool = True


def get_dtype(element):
    return np.dtype("?" if element == "i1" else f"{element[0]}{int(element[1:]) // 8}")


def list_operands(element):
    """Returns two arrays that contain every pair of the special values of type `element`."""
    dtype = get_dtype(element)
    if element == "i1":
        values = [0, 1, 1]
    elif element in FLOATS:
        limits = np.finfo(dtype)
        values = [np.nan, np.inf, -np.inf, 0.0, -0.0, 0.5, -1.5, 2.5, -3, 7.3, limits.max]
        values += [-3 * limits.smallest_subnormal, 0.1]
    else:
        values = [np.iinfo(dtype).min, -7, -1, 0, 1, 5, np.iinfo(dtype).max]
    return [np.array(side, dtype) for side in zip(*itertools.product(values, repeat=2))]


def list_cases(element):
    return list(_iter_float_cases(element) if element in FLOATS else _iter_integer_cases(element))


def _iter_float_cases(t):
    yield from (Case(f"%r = {op} %a : {t}", t) for op in EXACT_UNARY.split())
    yield from (Case(f"%r = math.{op} %a : {t}", t, 8) for op in ROUNDED_UNARY.split())
    yield from (Case(f"%r = {op} %a, %b : {t}", t) for op in EXACT_BINARY.split())
    yield from (Case(f"%r = math.{op} %a, %b : {t}", t, 2) for op in ("atan2", "powf"))
    yield from (Case(f"%r = arith.{op}numf %a, %b : {t}", t, 0, False) for op in ("min", "max"))
    # Small C libraries round the product, so this case uses an exact product.
    yield Case(f"%k = arith.constant -1.0 : {t}\n%r = math.fma %a, %k, %b : {t}", t)
    yield Case(f"%s, %r = math.sincos %a : {t}", t, 2)
    yield Case(f"%k = arith.constant 2.0 : {t}\n%r = math.clampf %a to [%b, %k] : {t}", t)
    for exponent in (-1.0, 0.0, 0.5, 2.0, 3.0, 1.5):
        yield Case(f"%k = arith.constant {exponent} : {t}\n%r = math.powf %a, %k : {t}", t, 2)
    yield Case(f"%k = arith.constant 8.0 : {t}\n%r = math.powf %k, %a : {t}", t, 2)
    for exponent in (3, -3, 2**60 + 1):
        yield Case(f"%k = arith.constant {exponent} : i64\n%r = math.fpowi %a, %k : {t}, i64", t, 2)
    for op in ("isnan", "isinf", "isfinite", "isnormal"):
        yield Case(f"%r = math.{op} %a : {t}", "i1")
    orders = (
        order + relation for order in "ou" for relation in ("eq", "ne", "lt", "le", "gt", "ge")
    )
    for predicate in (*orders, "ord", "uno"):
        yield Case(f"%r = arith.cmpf {predicate}, %a, %b : {t}", "i1")
    yield Case(f"%k = arith.cmpf olt, %a, %b : {t}\n%r = arith.select %k, %a, %b : {t}", t)
    yield Case(
        f"%k = math.copysign %a, %b : {t}\n%r = arith.bitcast %k : {t} to i{t[1:]}", f"i{t[1:]}"
    )
    for other in [name for name in FLOATS if name != t]:
        yield Case(f"%r = arith.{'extf' if other > t else 'truncf'} %a : {t} to {other}", other)
    for other, sign in itertools.product(INTEGERS[1:], "su"):
        yield Case(  # Clamps, since the result is undefined out of range.
            f"""%low = arith.constant {-100.0 if sign == "s" else 0.0} : {t}
            %high = arith.constant 100.0 : {t}
            %k = arith.maxnumf %a, %low : {t}
            %l = arith.minnumf %k, %high : {t}
            %r = arith.fpto{sign}i %l : {t} to {other}""",
            other,
        )


def _iter_integer_cases(t):
    yield from (Case(f"%r = arith.{op} %a, %b : {t}", t) for op in INTEGER_BINARY.split())
    odd = f"%k = arith.constant 1 : {t}\n%odd = arith.ori %b, %k : {t}\n"
    yield from (Case(f"{odd}%r = arith.{op} %a, %odd : {t}", t) for op in DIVISIONS.split())
    yield Case(f"{odd}%r = math.ipowi %odd, %a : {t}", t)
    yield from (Case(f"%r = math.{op} %a : {t}", t) for op in ("absi", "ctlz", "cttz", "ctpop"))
    for predicate in ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"):
        yield Case(f"%r = arith.cmpi {predicate}, %a, %b : {t}", "i1")
    for sign in "su":
        yield Case(f"%l, %r = arith.mul{sign}i_extended %a, %b : {t}", t)
    for op in ("add", "sub"):
        yield Case(f"%l, %r = arith.{op}ui_extended %a, %b : {t}, i1", "i1")
    for sign in "su":
        yield from (Case(f"%r = arith.{sign}itofp %a : {t} to {other}", other) for other in FLOATS)
        for other in INTEGERS[INTEGERS.index(t) + 1 :]:
            yield Case(f"%r = arith.ext{sign}i %a : {t} to {other}", other)
        cast = "arith.index_cast" + "ui" * (sign == "u")
        yield Case(f"%k = {cast} %a : {t} to index\n%r = arith.index_cast %k : index to i64", "i64")
    for other in INTEGERS[: INTEGERS.index(t)]:
        yield Case(f"%r = arith.trunci %a : {t} to {other}", other)


def _generate_terms(element):
    """Returns a matrix whose sums and products are exact in any order.

    For a float type, some rows contain NaN or both signed zeros.
    """
    rng, dtype = np.random.default_rng(0), get_dtype(element)
    if element not in FLOATS:
        return (
            rng.integers(-128, 128, (MATRIX_SIZE, MATRIX_SIZE)).astype(dtype)
            if element != "i1"
            else np.tri(MATRIX_SIZE, dtype=dtype)
        )
    terms = rng.choice([-2, -1, -0.5, 0.5, 1, 2], (MATRIX_SIZE, MATRIX_SIZE)).astype(dtype)
    terms[0], terms[0, 5], terms[1], terms[1, 5], terms[2, 3] = -0.0, 0.0, 0.0, -0.0, np.nan
    return terms


class Program:
    """A function whose arguments are `inputs`, then a buffer of `size` bytes for all results."""

    def __init__(self, forms, chosen=lambda code: True):
        self.inputs, self.size = [], 0
        self._ins, self._results, self._lines = [], [], []
        for element in (*FLOATS, *INTEGERS):
            pair = [self._add_input(array, element) for array in list_operands(element)]
            cases = [case for case in list_cases(element) if chosen(case.code)]
            count = len(self.inputs[-1])
            if "scalar" in forms:
                for start in range(0, len(cases), CASES_PER_LOOP):
                    self._add_scalar_loop(pair, cases[start : start + CASES_PER_LOOP], count)
            if "kernel" in forms:
                # An op with two results would make its entire kernel fall back to scalar loops.
                kernel_cases = [case for case in cases if ", %r =" not in case.code]
                for start in range(0, len(kernel_cases), CASES_PER_LOOP):
                    self._add_kernel(
                        pair, element, kernel_cases[start : start + CASES_PER_LOOP], count
                    )
            if "reduction" in forms:
                self._add_reductions(element, chosen)
        signature = ", ".join(
            ": ".join(parameter) for parameter in (*self._ins, ("%out", "memref<SIZExi8>"))
        )
        text = "\n".join([f"func.func @main({signature}) {{", *self._lines, "return }"])
        self.text = text.replace("SIZE", str(self.size))

    def list_differences(self, results, expected):
        """Returns a message for each case whose result is outside its tolerance."""
        messages = []
        for case, *count_and_offset in self._results:
            actual, reference = (
                np.frombuffer(data, get_dtype(case.result), *count_and_offset)
                for data in (results, expected)
            )
            if not (matches := compare_elements(case, actual, reference)).all():
                indices = np.flatnonzero(~matches)[:4]
                messages.append(
                    f"{case.code} at {indices}: {actual[indices]}, not {reference[indices]}"
                )
        return messages

    def _add_input(self, array, element):
        self.inputs.append(array)
        shape = "x".join(map(str, array.shape))
        self._ins.append((f"%in{len(self._ins)}", f"memref<{shape}x{element}>"))
        return self._ins[-1]

    def _add_output(self, case, count):
        start, view_type = self.size, f"memref<{count}x{case.result}>"
        self._results.append((case, count, start))
        self.size += -(-count * get_dtype(case.result).itemsize // 8) * 8
        self._lines += [
            f"%at{start} = arith.constant {start} : index",
            f"%out{start} = memref.view %out[%at{start}][] : memref<SIZExi8> to {view_type}",
        ]
        return f"%out{start}", view_type

    def _add_scalar_loop(self, pair, cases, count):
        outputs = [self._add_output(case, count) for case in cases]
        self._lines.append(f"affine.for %i = 0 to {count} {{")
        self._lines += [f"%{v} = affine.load {name}[%i] : {t}" for v, (name, t) in zip("ab", pair)]
        for index, (case, (name, element)) in enumerate(zip(cases, outputs)):
            self._lines += [
                _rename_values(case, index),
                f"affine.store %r{index}, {name}[%i] : {element}",
            ]
        self._lines.append("}")

    def _add_kernel(self, pair, element, cases, count):
        outputs = [self._add_output(case, count) for case in cases]
        arguments = "".join(f", %o{n}: {case.result}" for n, case in enumerate(cases))
        body = [f"^bb0(%a: {element}, %b: {element}{arguments}):"]
        body += [_rename_values(case, index) for index, case in enumerate(cases)]
        body.append(
            f"linalg.yield {_format_operands((f'%r{n}', c.result) for n, c in enumerate(cases))}"
        )
        self._add_generic(pair, outputs, ["(i) -> (i)"] * (2 + len(cases)), '"parallel"', body)

    def _add_reductions(self, t, chosen):
        """Adds reductions along rows and along columns, which are vectorized differently."""
        terms = self._add_input(_generate_terms(t), t)
        steps = [f"%r = arith.{op} %o, %a : {t}" for op in COMBINERS[t[0]].split()]
        steps.append(f"%p = arith.mul{t[0]} %a, %b : {t}\n%r = arith.add{t[0]} %o, %p : {t}")
        for step, subscript in itertools.product(filter(chosen, steps), ("i, k", "k, i")):
            output = self._add_output(Case(step, t, 0, "imum" in step), MATRIX_SIZE)
            maps = ["(i) -> (i, 0)", "(i) -> (i)"]
            copy = [f"^bb0(%a: {t}, %o: {t}):", f"linalg.yield %a : {t}"]
            self._add_generic([terms], [output], maps, '"parallel"', copy)
            maps = [f"(i, k) -> ({indices})" for indices in (subscript, "4, k", "i")]
            body = [f"^bb0(%a: {t}, %b: {t}, %o: {t}):", step, f"linalg.yield %r : {t}"]
            self._add_generic([terms, terms], [output], maps, '"parallel", "reduction"', body)

    def _add_generic(self, inputs, outputs, maps, kinds, body):
        affine_maps = ", ".join(f"affine_map<{text}>" for text in maps)
        self._lines += [
            f"linalg.generic {{indexing_maps = [{affine_maps}], iterator_types = [{kinds}]}}",
            f"ins({_format_operands(inputs)}) outs({_format_operands(outputs)}) {{",
            *body,
            "}",
        ]


def _format_operands(values):
    return " : ".join(map(", ".join, zip(*values)))


def _rename_values(case, index):
    """Returns the code of `case` with `index` appended to each SSA name except %a and %b."""
    return re.sub(r"%(?![ab]\b)\w+", rf"\g<0>{index}", case.code)


def compare_elements(case, actual, reference):
    """Returns a mask of the elements of `actual` that are within the tolerance of `case`."""
    if reference.dtype.kind != "f":
        return actual == reference
    with np.errstate(all="ignore"):
        step = np.spacing(np.minimum(np.abs(reference), np.finfo(reference.dtype).max / 2))
        near = (actual == reference) | (
            np.abs(actual.astype(float) - reference) <= case.ulps * step
        )
    signs = np.signbit(actual) == np.signbit(reference) if case.signed_zero else True
    return (near & signs) | (np.isnan(actual) & np.isnan(reference))
