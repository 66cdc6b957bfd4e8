"""Measures the stack of the library functions that built code calls, on the emulated machines.

python benchmarks/library_stack.py [MACHINE...]

It prints the maximum of each category beside the allowance of `memplan/codegen/stack.py`, and
fails if one exceeds it. It calls each function with every pair of special and ordinary operands.
"""

import argparse
import itertools
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from board.machines import MACHINES, VARIANTS

from memplan.codegen.cross import normalize_triple
from memplan.codegen.machine import resolve_target
from memplan.codegen.stack import get_library_allowance

UNARY_FUNCTIONS = (
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh exp exp2 expm1 log log2 log10 "
    "log1p cbrt erf erfc sqrt ceil floor round rint trunc"
)
BINARY_FUNCTIONS = "atan2 pow fmod fmin fmax"
FLOAT_TYPES = {"f": "float", "": "double"}
INTEGER_TYPES = ("int32_t", "uint32_t", "int64_t", "uint64_t")
OPERANDS = (
    "NAN, INFINITY, -INFINITY, 0.0, -0.0, 1e-320, 1e-42, 1e-9, 0.1, -0.3, 0.5, 0.7, -0.9, 1.0, "
    "-1.0, 1.1, -1.5, 1.5707963267948966, 2.5, -3.0, 5.5, 7.3, 20.0, -30.0, 88.5, -100.0, 710.0, "
    "6401.0, 1e6, -3e9, 7e18, 1e22, 3e38, 1e100, -1.7e308"
)
SOURCE = """
#include <math.h>
#include "{header}"
static const double operands[] = {{{operands}}};
static const int64_t integers[] = {{
  1, 3, -7, 1000003, -2147483647, 0x123456789abcdef, -1ll << 62 | 1}};
volatile float float_a, float_b, float_result;
volatile double double_a, double_b, double_result;
{integer_variables}
volatile size_t length;
_Alignas(8) char source[300], target[300];
uint32_t used[{count}];
{functions}
int main(void) {{
  memset(used, 0, sizeof used);
  const int count = sizeof operands / sizeof *operands;
  for (int i = 0; i < count; i++) for (int j = 0; j < count; j++) {{
    float_a = double_a = operands[i], float_b = double_b = operands[j];
    {integer_assignments}
    length = 8 * i + j % 8;
    {calls}
  }}
  return write(1, used, sizeof used) < 0;
}}
"""


def list_statements():
    """Yields a symbol of the category, a C statement, and whether it has several operands."""
    for suffix, ctype in FLOAT_TYPES.items():
        a, b, result = (f"{ctype}_{name}" for name in ("a", "b", "result"))
        for name in UNARY_FUNCTIONS.split():
            yield name + suffix, f"{result} = {name}{suffix}({a})", False
        for name in BINARY_FUNCTIONS.split():
            yield name + suffix, f"{result} = {name}{suffix}({a}, {b})", True
        yield f"fma{suffix}", f"{result} = fma{suffix}({a}, {b}, {a})", True
        yield f"ldexp{suffix}", f"{result} = ldexp{suffix}({a}, (int)length - 150)", True
        pointers = f"({ctype} *)source, ({ctype} *)target"
        yield f"sincos{suffix}", f"sincos{suffix}({a}, {pointers})", False
        for operator in "+-*/":
            yield "__adddf3", f"{result} = {a} {operator} {b}", True
        for condition in (f"{a} < {b}", f"{a} >= {b}", f"{a} == {b}", f"isunordered({a}, {b})"):
            yield "__adddf3", f"int32_t_result = {condition}", True
        for other in (*INTEGER_TYPES, *FLOAT_TYPES.values()):
            yield "__adddf3", f"{result} = {other}_a; {other}_result = {a}", False
    for ctype, operator in itertools.product(INTEGER_TYPES, ("*", "/", "%", "<<", ">>")):
        operand = f"{ctype}_b" if operator in "*/%" else "length % 32"
        yield "__divdi3", f"{ctype}_result = {ctype}_a {operator} {operand}", True
    for name in ("memcpy", "memmove"):
        yield name, f"{name}(target + length % 3, source + length % 5, length)", True
    yield "memmove", "memmove(target + length % 5, target, length)", True
    yield "memset", "memset(target + length % 3, 1, length)", True


def measure_machine(machine, directory):
    """Returns the maximum bytes of stack by symbol."""
    statements = list(list_statements())
    if "arm-none-eabi" in machine.compiler:
        statements += [
            (f"__aeabi_{name}", f"void __aeabi_{name}(); __aeabi_{name}(target, {arguments})", True)
            for base, arguments in (
                *[(base, "source, length") for base in ("memcpy", "memmove")],
                ("memset", "length, 1"),
                ("memclr", "length"),
            )
            for name in (base, f"{base}4", f"{base}8")
        ]
    word_count = 1024
    source = SOURCE.format(
        header=Path(__file__).parents[1] / "tests/board/stack_probe.h",
        operands=OPERANDS,
        count=len(statements),
        integer_variables="".join(f"volatile {t} {t}_a, {t}_b, {t}_result;" for t in INTEGER_TYPES),
        integer_assignments="".join(
            f"{t}_a = integers[i % 7], {t}_b = integers[j % 7];" for t in INTEGER_TYPES
        ),
        functions="\n".join(
            f"__attribute__((noinline)) void measure{index}(void) {{ if (length > 300) write(1, "
            f"used, 0); MEASURE_STACK(used[{index}], {word_count}, {statement}); }}"
            for index, (_, statement, _) in enumerate(statements)
        ),
        calls="\n".join(
            f"if (!j || {int(is_binary)}) measure{index}();"
            for index, (_, _, is_binary) in enumerate(statements)
        ),
    )
    (directory / "net.h").write_text("")
    machine = replace(machine, compiler=f"{machine.compiler} -fno-builtin -D_GNU_SOURCE -w")
    used = np.frombuffer(machine.run(directory, source, objects=()), np.uint32)
    assert used.max() < 4 * word_count, "expected the pattern to extend beyond the used stack"
    maxima = {}
    for (symbol, _, _), size in zip(statements, used.tolist(), strict=True):
        maxima[symbol] = max(maxima.get(symbol, 0), size)
    return maxima


def list_machines():
    """Returns the tests' machines, and those again with newlib-nano or with dynamic linking."""
    machines = MACHINES | VARIANTS
    for name, machine in list(machines.items()):
        if "rdimon" in machine.compiler:
            compiler = f"{machine.compiler} --specs=nano.specs"
            machines[f"{name}-nano"] = replace(machine, compiler=compiler)
        elif match := re.fullmatch(r"(.*)-gcc -static", machine.compiler):
            root = "/" if match[1].startswith("x86_64") else f"/usr/{match[1]}"
            machines[f"{name}-dynamic"] = replace(
                machine, compiler=f"{match[1]}-gcc", emulator=f"{machine.emulator} -L {root}"
            )
    return machines


def main():
    machines, has_failed = list_machines(), False
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MACHINE", choices=machines)
    for name in parser.parse_args().names or machines:
        match = re.search(r"--target=(\S+)", machines[name].flags)
        triple = normalize_triple(match[1]) if match else resolve_target().triple
        with tempfile.TemporaryDirectory() as directory:
            maxima = measure_machine(machines[name], Path(directory))
        deepest = {}
        for symbol in sorted(maxima, key=maxima.get):
            deepest[get_library_allowance(symbol, triple)] = symbol
        for allowance, symbol in sorted(deepest.items()):
            print(f"{name}: {symbol} uses {maxima[symbol]} of {allowance} bytes", flush=True)
            has_failed |= maxima[symbol] > allowance
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
