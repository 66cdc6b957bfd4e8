"""Tests of how the commands validate and write their output files."""

import errno
import os
import resource
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from memplan import temporary_files
from memplan.cli.main import main
from memplan.files import write_files_atomically

MODEL = """
func.func @main(%x: tensor<2xf32>, %w: tensor<2xf32>) -> tensor<2xf32> {
  %y = linalg.add ins(%x, %w : tensor<2xf32>, tensor<2xf32>) outs(%x : tensor<2xf32>)
      -> tensor<2xf32>
  return %y : tensor<2xf32>
}"""
PACKED = b"id,lower,upper,size,offset\na,0,1,8,0\n"
# Each command, the file that it then writes, and the files that it reads.
COMMANDS = {
    "run m.mlir --inputs x.npz --params w.npz -o out": ("out", "m.mlir x.npz w.npz"),
    "report m.mlir --params w.npz -o out.json": ("out.json", "m.mlir w.npz"),
    "report t.csv -o out.svg": ("out.svg", "t.csv"),
    "pack t.csv -o out": ("out", "t.csv"),
    "pack --input t.csv -o out": ("out", "t.csv"),
    "build m.mlir --params w.npz": ("net.h", "m.mlir w.npz"),
    "build m.mlir --name other -o new/..": ("other.o", "m.mlir"),
}
every_command = pytest.mark.parametrize("command", COMMANDS)


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.mlir").write_text(MODEL)
    Path("t.csv").write_bytes(PACKED)
    np.savez("x.npz", np.float32([1, 2]))
    np.savez("w.npz", np.float32([3, 4]))


def snapshot_directory():
    """Returns the content of each file under the working directory, and False for other paths."""
    return {path: os.path.isfile(path) and path.read_bytes() for path in Path().rglob("*")}


@pytest.fixture
def get_error(capsys):
    """Returns a function that runs a failing command, checks that no file changed, and returns the
    error line.
    """

    def get_error(command):
        before = snapshot_directory()
        assert main(command.split()) == 1
        assert snapshot_directory() == before
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return get_error


def run_in_subprocess(command, **options):
    code = "import sys; from memplan.cli.main import main; sys.exit(main())"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.run([sys.executable, "-c", code, *command.split()], **options)


@every_command
@pytest.mark.parametrize("link", [os.symlink, os.link, None])
def test_output_that_aliases_an_input_is_rejected(command, link, get_error):
    output, sources = COMMANDS[command]
    for source in sources.split():
        (link or os.rename)(source, output)
        line = get_error(command if link else command.replace(source, f"./{output}"))
        assert f"{output}: error: writing it would destroy the input" in line
        os.remove(output) if link else os.rename(output, source)


@pytest.mark.parametrize(
    ("command", "data"),
    [("run -o w.bin", "w.bin"), ("report -o w.svg", "w.svg"), ("build", "net.o")],
)
def test_output_that_aliases_external_data_is_rejected(command, data, get_error):
    onnx = pytest.importorskip("onnx")
    weights = onnx.numpy_helper.from_array(np.ones(2, np.float32), "w")
    result = onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [2])
    node = onnx.helper.make_node("Relu", ["w"], ["y"])
    model = onnx.helper.make_model(onnx.helper.make_graph([node], "g", [], [result], [weights]))
    onnx.save(model, "m.onnx", save_as_external_data=True, location=data, size_threshold=0)
    assert f"would destroy the input {data}" in get_error(f"{command} m.onnx")


def test_outputs_that_alias_each_other_are_rejected(get_error):
    os.symlink("net.o", "net.h")
    assert "net.h: error: this output is the same file as net.o" in get_error("build m.mlir")
    Path("net.o").write_text("earlier")
    assert "the same file" in get_error("build m.mlir")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("pack t.csv", b"standard output: error: writing it would destroy the input t.csv"),
        ("pack t.csv -o /dev/stdout", b"would destroy the input t.csv"),
        ("pack other.csv -o t.csv", b"t.csv: error: this output is the same file as standard"),
    ],
)
def test_standard_output_is_checked_for_aliasing(command, message):
    shutil.copy("t.csv", "other.csv")
    with open("t.csv", "ab") as file:
        process = run_in_subprocess(command, stdout=file)
    assert process.returncode == 1 and message in process.stderr
    assert Path("t.csv").read_bytes() == PACKED


@every_command
@pytest.mark.parametrize(
    ("create_output", "message"),
    [
        (lambda path: os.symlink(path, path), os.strerror(errno.ELOOP)),
        (os.mkdir, "expected a file to write, but this is a directory"),
        (lambda path: os.symlink("absent/file", path), "the directory absent does not exist"),
        (lambda path: Path(path).touch(0o444), "the file is read-only"),
    ],
)
def test_unwritable_output_is_rejected_before_inputs_are_read(
    command, create_output, message, get_error
):
    output, _ = COMMANDS[command]
    create_output(output)
    Path("m.mlir").write_text("not read")
    Path("t.csv").write_text("not read")
    assert get_error(command).replace("new/../", "") == f"{output}: error: {message}"


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("pack t.csv -o absent/out", "absent/out: error: the directory absent does not exist"),
        ("pack t.csv -o absent/", "absent/: error: the directory absent does not exist"),
        ("pack t.csv -o m.mlir/out", "m.mlir/out: error: Not a directory"),
        ("pack t.csv --output=", "error: expected a file to write, but its name is empty"),
        ("pack t.csv -o /dev/full", "/dev/full: error: No space left on device"),
        ("build m.mlir -o t.csv", "t.csv: error: expected a directory, but this is a file"),
        ("build absent.mlir -o new/deep", "absent.mlir: error: No such file or directory"),
    ],
)
def test_errors_name_the_path_as_it_was_given(command, line, get_error):
    assert get_error(command) == line


def test_partial_write_keeps_the_old_file():
    Path("out").write_text("earlier")
    before = snapshot_directory()
    process = run_in_subprocess(
        "pack t.csv -o out", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9, 9))
    )
    assert (process.returncode, process.stderr) == (1, b"out: error: File too large\n")
    assert snapshot_directory() == before


def test_a_closed_standard_output():
    process = run_in_subprocess("pack t.csv", preexec_fn=lambda: os.close(1))
    assert (process.returncode, process.stderr) == (0, b"1 buffers in 8 bytes, which is optimal\n")


def test_printing_to_a_full_disk():
    with open("/dev/full", "wb") as full:
        process = run_in_subprocess("pack t.csv", stdout=full)
    assert process.returncode == 1
    assert process.stderr == b"standard output: error: No space left on device\n"


@pytest.mark.parametrize(
    ("outputs_exist", "failing_call"),
    [(True, 0), (True, 1), (True, 2), (True, 3), (False, 0), (False, 1)],
)
def test_a_failed_build_replaces_neither_file(outputs_exist, failing_call, get_error, monkeypatch):
    for name in ("net.o", "net.h") if outputs_exist else ():
        Path(name).write_text(f"an earlier {name}")
    renames, replace = iter(range(99)), os.replace

    def replace_or_fail(source, target):
        if next(renames) == failing_call:
            raise OSError(errno.ENOSPC, "No space", source)
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_or_fail)
    assert get_error("build m.mlir") in ("net.o: error: No space", "net.h: error: No space")


def test_failed_header_write_keeps_the_old_object(get_error):
    Path("net.o").write_text("earlier")
    os.symlink("/dev/full", "net.h")
    assert get_error("build m.mlir") == "net.h: error: No space left on device"


@every_command
def test_modes_and_links_are_kept(command):
    output, _ = COMMANDS[command]
    os.mkdir("far")
    os.symlink("far/link", output)
    os.symlink("file", "far/link")
    target, original_umask = Path("far/file"), os.umask(0o027)
    try:
        assert main(command.split()) == 0
        assert stat.S_IMODE(target.stat().st_mode) == 0o640
        content, files = target.read_bytes(), set(snapshot_directory())
        for mode in (0o600, 0o775):
            target.write_text("earlier")
            target.chmod(mode)
            os.utime(target, (0, 0))
            assert main(command.split()) == 0
            assert stat.S_IMODE(target.stat().st_mode) == mode
            assert target.read_bytes() == content and target.stat().st_mtime > 0
    finally:
        os.umask(original_umask)
    assert os.path.islink(output) and os.path.islink("far/link")
    assert set(snapshot_directory()) == files


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change a file's owner")
def test_the_owner_is_kept():
    Path("out").touch()
    os.chown("out", 1234, 5678)
    assert main(["pack", "t.csv", "-o", "out"]) == 0
    assert (os.stat("out").st_uid, os.stat("out").st_gid) == (1234, 5678)


@every_command
def test_fifo_receives_the_same_bytes_as_a_file(command):
    output = Path(COMMANDS[command][0])
    assert main(command.split()) == 0
    content = output.read_bytes()
    output.unlink()
    os.mkfifo(output)
    with ThreadPoolExecutor(1) as pool:
        read = pool.submit(output.read_bytes)
        try:
            assert main(command.split()) == 0
        except BaseException:
            output.write_bytes(b"")  # unblocks the reader
            raise
        assert read.result() == content
    assert output.is_fifo()


@pytest.mark.parametrize(
    "command", ["pack t.csv", "report t.csv", "run m.mlir --inputs x.npz --params w.npz"]
)
def test_the_null_device(command):
    assert main([*command.split(), "-o", os.devnull]) == 0
    assert Path(os.devnull).is_char_device()


@pytest.mark.parametrize("command", ["pack t.csv", "report t.csv --json"])
def test_dev_stdout_gets_the_output_once_and_nothing_else(command):
    expected = run_in_subprocess(command).stdout
    assert expected and run_in_subprocess(f"{command} -o /dev/stdout").stdout == expected
    Path("log").write_bytes(b"earlier\n")
    with open("log", "ab") as log:
        assert run_in_subprocess(f"{command} -o /dev/stdout", stdout=log).returncode == 0
    assert Path("log").read_bytes() == b"earlier\n" + expected


KILLED_WRITER = """
import os, sys
from memplan.files import write_files_atomically

def kill_process(*_):
    os.kill(os.getpid(), 9)

def write_chunks():
    yield b"new"
    if sys.argv[1] == "write":
        kill_process()

def replace_or_kill(source, target, replace=os.replace):
    (kill_process if target == sys.argv[1] else replace)(source, target)

os.replace = replace_or_kill
write_files_atomically({"net.o": write_chunks(), "net.h": b"new"})
"""


@pytest.mark.parametrize("step", ["write", "net.o", "net.h"])
def test_killed_write_leaves_nothing_after_the_next_write(step):
    outputs = [Path("net.o"), Path("net.h")]
    for path in outputs:
        path.write_text("old")
    Path(f".{'a' * 32}.part").write_text("a file of another program")
    expected_paths = set(snapshot_directory()) - set(outputs)
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, step]).returncode == -9
    assert len({path.read_text() for path in outputs if path.exists()}) <= 1
    assert main(["pack", "t.csv", "-o", "out"]) == 0
    assert set(snapshot_directory()) - {*outputs, Path("out")} == expected_paths


@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_temporary_files_of_a_running_writer_are_kept(has_unnamed_files, monkeypatch):
    if not has_unnamed_files:
        monkeypatch.setattr(temporary_files, "_DESCRIPTOR_DIRECTORY", "absent")
    Path("net.o").write_text("old")
    replace, file_counts = os.replace, []

    def replace_after_cleanup(source, target):
        temporary_files.delete_stale_files(".")
        file_counts.append(len(list(Path().glob(".memplan-*"))))
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_after_cleanup)
    write_files_atomically({"net.o": b"code", "net.h": b"header"})
    assert file_counts == [2, 3, 2] and not list(Path().glob(".memplan-*"))
    assert (Path("net.o").read_bytes(), Path("net.h").read_bytes()) == (b"code", b"header")
