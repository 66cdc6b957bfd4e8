"""Tests of target features: the defaults, `--features`, and the loader's checks."""

import re
import subprocess
import sys
from dataclasses import replace
from functools import cache

import llvmlite.binding as llvm
import numpy as np
import pytest
from board.machines import MACHINES, VARIANTS

import memplan
from memplan import MemplanError
from memplan.cli.main import main
from memplan.codegen import backend, features, machine
from memplan.codegen.cross import get_default_features, normalize_triple
from memplan.codegen.machine import compile_to_object, list_instruction_sets, resolve_target
from memplan.runtime import compiled_file, host
from memplan.runtime.legacy_features import get_required_features
from memplan.target import linux

X86_64, AARCH64 = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
FUNCTIONS = "".join(
    f"define void @f{index}(ptr %p, ptr %q) {{\n%a = load {kind}, ptr %p\n%b = load {kind}, ptr %q"
    f"\n%c = {op} {kind} %a, %b\nstore {kind} %c, ptr %p\nret void\n}}\n"
    for index, (op, kind) in enumerate(
        [("fmul", "float"), ("fmul", "double"), ("fmul", "<4 x float>"), ("add", "<4 x i32>")]
    )
)
# LLVM selects VPMADD52 for this where it has AVX-IFMA.
MULTIPLY_ADD = """define <4 x i64> @f(<4 x i16> %a, <4 x i16> %b, <4 x i64> %c) {
  %x = zext <4 x i16> %a to <4 x i64>
  %y = zext <4 x i16> %b to <4 x i64>
  %product = mul <4 x i64> %x, %y
  %sum = add <4 x i64> %product, %c
  ret <4 x i64> %sum
}"""
SQUARE = """func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %y = arith.mulf %x, %x : tensor<8xf32>
  return %y : tensor<8xf32>
}"""
ALDER_LAKE_FLAGS = (
    "sse sse2 pni ssse3 fma sse4_1 sse4_2 movbe popcnt avx f16c abm 3dnowprefetch bmi1 avx2 bmi2 "
    "avx_vnni gfni"
)
"""Arrow Lake has no other flag for arithmetic."""
CORTEX_A72_FLAGS = "fp asimd evtstrm crc32 cpuid"
NEOVERSE_N1_FLAGS = f"{CORTEX_A72_FLAGS} atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"
NEOVERSE_V1_FLAGS = f"{NEOVERSE_N1_FLAGS} jscvt fcma asimdfhm i8mm bf16 sve svei8mm"


@cache
def list_cpus(triple):
    """Returns LLVM's CPU names for `triple`, from a subprocess because LLVM prints them only once
    per process.
    """
    script = (
        "import llvmlite.binding as llvm; llvm.initialize_all_targets(); "
        f"llvm.Target.from_triple({triple!r}).create_target_machine('help', codemodel='default')"
    )
    listing = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    return re.findall(r"(?m)^  (\S+)", listing.stderr.decode().partition("Available features")[0])


def compile_to_assembly(text, triple, cpu, feature_string):
    settings = features.get_machine_settings(triple, cpu, feature_string)
    return backend.compile_modules([text], triple, settings, True).decode()


@pytest.fixture
def probe_in_process(monkeypatch):
    """Saves a child process for each probe of a valid target."""
    monkeypatch.setattr(features, "_compile_probe", compile_to_assembly)


@pytest.fixture
def emulate_host(monkeypatch):
    def apply(architecture, flags):
        key = "flags" if architecture == "x86_64" else "Features"
        monkeypatch.setattr(host.platform, "machine", lambda: architecture)
        monkeypatch.setattr(host, "describe_cpu", lambda: f"{key}\t: {flags}")

    return apply


def test_soft_float_triples_use_no_fpu_or_vector_unit_on_any_cpu():
    arm, riscv = normalize_triple("arm-none-eabi"), normalize_triple("riscv32-none-elf")
    cases = [(arm, cpu) for cpu in list_cpus(arm)]
    cases += [
        (normalize_triple(f"{name}-none-eabi"), "") for name in ("armv7a", "armv8a", "armv8r")
    ]
    cases += [(riscv, f"sifive-{name}") for name in ("e24", "e34", "e76")]
    cases += [
        (normalize_triple("riscv64-none-elf"), cpu)
        for cpu in ("sifive-s54", "sifive-u74", "sifive-x280", "sifive-p670", "spacemit-x60")
    ]
    assert len(cases) > 100
    for triple, cpu in cases:
        assembly = compile_to_assembly(FUNCTIONS, triple, cpu, get_default_features(triple, cpu))
        assert not re.search(r"(?m)^\t[vf]", assembly), (triple, cpu)


@pytest.mark.parametrize(
    ("triple", "cpu", "requested", "expected_instructions", "integer_unit"),
    [
        ("thumbv7em-none-eabi", "cortex-m4", "", set(), "dsp"),
        ("thumbv7em-none-eabi", "cortex-m4", "+vfp4d16sp", {"vmul.f32"}, "dsp"),
        ("thumbv7em-none-eabihf", "cortex-m7", "", {"vmul.f32"}, "dsp"),
        ("thumbv7em-none-eabihf", "cortex-m7", "+fp64", {"vmul.f32", "vmul.f64"}, "dsp"),
        ("armv8r-none-eabihf", "cortex-r52", "", {"vmul.f32"}, "dsp"),
        ("armv8r-none-eabihf", None, "", {"vmul.f32"}, "dsp"),
        ("thumbv8m.main-none-eabihf", "cortex-m33", "-dsp", {"vmul.f32"}, "scalar"),
        ("thumbv8.1m.main-none-eabi", "cortex-m55", "", set(), "dsp"),
        ("thumbv8.1m.main-none-eabi", "cortex-m55", "+mve", {"vadd.i32"}, "helium"),
        ("thumbv8.1m.main-none-eabihf", "cortex-m52", "", {"vmul.f32", "vadd.i32"}, "helium"),
        ("thumbv8.1m.main-none-eabihf", "cortex-m85", "-mve", {"vmul.f32", "vmul.f64"}, "dsp"),
        ("riscv32-none-elf", "sifive-e34", "+f", {"fmul.s"}, "scalar"),
    ],
)
@pytest.mark.usefixtures("probe_in_process")
def test_features_select_instructions(triple, cpu, requested, expected_instructions, integer_unit):
    target = resolve_target(cpu, normalize_triple(triple), requested)
    assembly = compile_to_assembly(FUNCTIONS, target.triple, target.cpu, target.features)
    assert set(re.findall(r"\t([vf](?:mul|add)\S+)", assembly)) == expected_instructions
    assert not re.search(r"vmul\.f32\s+q", assembly), "floating-point Helium is optional"
    assert target.integer_unit == integer_unit


@pytest.mark.parametrize(
    ("triple", "cpu", "requested", "vector_bytes", "integer_unit"),
    [
        (X86_64, "cascadelake", "-avx2", 32, "sse2"),
        (X86_64, "haswell", "+avx512vnni,+avx512bw", 64, "avx512vnni"),
        (X86_64, "haswell", "+avx512bw,-avx", 16, "sse2"),
        (AARCH64, "cortex-a53", "+dotprod", 16, "dotprod"),
        (AARCH64, "cortex-a76", "-neon", 4, "scalar"),
    ],
)
@pytest.mark.usefixtures("probe_in_process")
def test_features_select_vector_units(triple, cpu, requested, vector_bytes, integer_unit):
    target = resolve_target(cpu, triple, requested)
    assert (target.vector_bytes, target.integer_unit) == (vector_bytes, integer_unit)


def test_soft_float_code_runs_with_the_fpu_disabled(tmp_path):
    board, values = VARIANTS["m4-soft"], np.arange(8, dtype="f") / 3
    assert board.build(tmp_path, SQUARE) == 0
    np.testing.assert_array_equal(board.call(tmp_path, [values], [("f4", 8)]), [values * values])
    assert board.build(tmp_path, SQUARE, "--features=+vfp4d16sp") == 0
    with pytest.raises(AssertionError, match="exit status 3"):  # from the fault handler
        board.call(tmp_path, [values], [("f4", 8)])


@pytest.mark.parametrize(
    ("name", "requested", "message"),
    [
        (
            "cortex-m4",
            "+avx2",
            "features that LLVM has for thumbv7em-unknown-none-eabihf, got '+av",
        ),
        ("cortex-m4", "fp64", "list of +NAME and -NAME"),
        ("cortex-m4", "+fp64,", "list of +NAME and -NAME"),
        ("cortex-m4", "+help", "list of +NAME and -NAME"),
        ("cortex-m4", "-fpregs", "registers of an FPU"),
        ("aarch64", "-fp-armv8", "registers of an FPU"),
        ("riscv32", "+64bit", "expected --features that LLVM can use"),
    ],
)
def test_invalid_features_are_refused(tmp_path, capsys, name, requested, message):
    (tmp_path / "m.mlir").write_text(SQUARE)
    flags = [*MACHINES[name].flags.split(), f"--features={requested}"]
    assert main(["build", f"-o={tmp_path}", str(tmp_path / "m.mlir"), *flags]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "net.o").exists()


def test_report_takes_features(tmp_path, capsys):
    (tmp_path / "m.mlir").write_text(SQUARE)
    assert main(["report", str(tmp_path / "m.mlir"), "--features=+unknown"]) == 1
    assert "got '+unknown'" in capsys.readouterr().err


@pytest.mark.usefixtures("probe_in_process")
def test_legacy_table_has_the_features_of_each_aarch64_cpu():
    """It also shows that the probe finds the features whatever the CPU's tuning."""
    for cpu in list_cpus(AARCH64):
        expected = {"fp-armv8", "neon", *get_required_features("aarch64", cpu, (), b"")}
        assert features.resolve_features(AARCH64, cpu, "").split(",") == sorted(
            f"+{name}" for name in expected
        )


@pytest.mark.parametrize(
    ("cpu", "flags", "missing"),
    [
        ("cortex-a72", CORTEX_A72_FLAGS, None),
        ("cortex-a76", CORTEX_A72_FLAGS, "dotprod, fullfp16, lse, rcpc, rdm"),
        ("cortex-a76", NEOVERSE_N1_FLAGS, None),
        ("apple-m1", NEOVERSE_N1_FLAGS, "fp16fml"),
        ("neoverse-v1", NEOVERSE_V1_FLAGS, None),
        ("neoverse-v2", NEOVERSE_V1_FLAGS, "sve2"),
    ],
)
@pytest.mark.usefixtures("probe_in_process")
def test_aarch64_files_are_checked_against_hwcaps(emulate_host, cpu, flags, missing):
    current_features = tuple(list_instruction_sets(resolve_target(cpu, AARCH64)))
    emulate_host("aarch64", flags)
    for listed_features in current_features, ():  # a legacy file may list none
        processor = host.Processor("aarch64", cpu, listed_features)
        if missing is None:
            processor.check_host_support()
        else:
            with pytest.raises(MemplanError, match=f"which lacks {missing}$"):
                processor.check_host_support()


@pytest.mark.usefixtures("probe_in_process")
def test_compile_checks_cpu_against_an_aarch64_host(monkeypatch, emulate_host):
    emulate_host("aarch64", NEOVERSE_N1_FLAGS)
    monkeypatch.setattr(linux, "read_cpuinfo", host.describe_cpu)
    monkeypatch.setattr(llvm, "get_process_triple", lambda: AARCH64)
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: "neoverse-n1")
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: {"neon": True, "sve": False})
    monkeypatch.setattr(machine, "resolve_target", resolve_target.__wrapped__)
    assert machine.resolve_target().integer_unit == "dotprod"
    machine.require_runnable(machine.resolve_target("cortex-a76"))
    with pytest.raises(MemplanError, match=r"this neoverse-n1, which lacks fp16fml, i8mm$"):
        memplan.compile(memplan.parse(SQUARE), cpu="apple-m2", cache=False)


def test_legacy_file_from_a_host_with_sve_disabled_loads_there(emulate_host):
    emulate_host("aarch64", NEOVERSE_V1_FLAGS.replace(" sve ", " "))
    host.Processor("aarch64", "neoverse-v1", ("lse", "neon")).check_host_support()
    with pytest.raises(MemplanError, match="lacks sve"):
        host.Processor("aarch64", "neoverse-v1", ("lse", "neon", "sve")).check_host_support()


def test_arrow_lake_code_needs_only_what_linux_reports(emulate_host):
    target = resolve_target("arrowlake", X86_64)
    emulate_host("x86_64", ALDER_LAKE_FLAGS)
    assert host.find_missing_features(list_instruction_sets(target)) == []
    assert "avxvnni" in list_instruction_sets(target)
    assert set(list_instruction_sets(target)) < linux.FEATURE_FLAGS["x86_64"].keys()
    legacy_features = ("avx2", "avxifma", "avxneconvert", "avxvnniint16", "avxvnniint8")
    legacy = host.Processor("x86_64", "arrowlake", legacy_features)
    legacy.check_host_support(compile_to_object(MULTIPLY_ADD, target))
    settings = features.get_machine_settings(X86_64, "arrowlake", "")
    with pytest.raises(MemplanError, match="needs avxifma, which Linux does not report: compile"):
        legacy.check_host_support(backend.compile_modules([MULTIPLY_ADD], X86_64, settings))


@pytest.mark.parametrize(
    ("feature", "intrinsic", "operand_type"),
    [
        ("avxvnniint8", "avx2.vpdpbssd.256", "<32 x i8>"),
        ("avxvnniint8", "avx2.vpdpbuuds.256", "<32 x i8>"),
        ("avxvnniint16", "avx2.vpdpwusd.256", "<16 x i16>"),
        ("avxvnni", "avx512.vpdpbusd.256", "<32 x i8>"),
    ],
)
def test_legacy_code_is_scanned_for_unreported_instructions(feature, intrinsic, operand_type):
    parameters = f"<8 x i32> %sum, {operand_type} %a, {operand_type} %b"
    text = f"""define <8 x i32> @f({parameters}) {{
      %result = call <8 x i32> @llvm.x86.{intrinsic}({parameters})
      ret <8 x i32> %result
    }}"""
    code = backend.compile_modules(
        [text], X86_64, features.get_machine_settings(X86_64, "arrowlake-s", "")
    )
    listed_features = ("avx10.1", "avxifma", "avxneconvert", "avxvnniint16", "avxvnniint8")
    expected = [feature] if feature in listed_features else []
    assert get_required_features("x86_64", "arrowlake-s", listed_features, code) == expected


@pytest.mark.skipif(not resolve_target().triple.startswith("x86_64"), reason="needs an x86 host")
def test_load_checks_the_features_of_a_legacy_file(tmp_path):
    (tmp_path / "m.mlir").write_text(SQUARE)
    assert main(["compile", str(tmp_path / "m.mlir"), "--cpu=x86-64", f"-o={tmp_path}/a"]) == 0
    compiled = compiled_file.read(tmp_path / "a")

    def load_with_features(*names):
        processor = replace(compiled.shared.processor, features=names)
        shared = replace(compiled.shared, processor=processor)
        compiled_file.write(tmp_path / "b", replace(compiled, shared=shared))
        return memplan.load(tmp_path / "b")

    assert load_with_features("avxifma", "sse2")(np.full(8, 3, "f")).tolist() == [9] * 8
    with pytest.raises(MemplanError, match="needs egpr, which Linux does not report"):
        load_with_features("egpr", "sse2")
