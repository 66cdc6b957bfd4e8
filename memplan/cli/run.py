"""`memplan run` compiles or loads a model, and runs it on the arrays of an `.npz` file."""

import io
import re
import zipfile
from argparse import ArgumentParser, Namespace
from typing import Any

import numpy as np

from memplan.cli.options import (
    add_compile_options,
    build_options,
    iter_input_files,
    reject_compile_options,
)
from memplan.compiler import compile_with_options
from memplan.compiler.options import EXECUTORS
from memplan.errors import MemplanError
from memplan.files import check_outputs, write_atomically, write_stdout
from memplan.frontend.arrays import match_arrays, read_npz, restore_dtype
from memplan.runtime import compiled_file
from memplan.runtime.executable import Executable, load
from memplan.runtime.signature import Signature


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=".mlir, .onnx, .tflite or a compiled file")
    parser.add_argument(
        "--inputs", metavar="IN.npz", help="the arguments: by name where all match, else in order"
    )
    parser.add_argument(
        "-o", "--output", metavar="OUT.npz", help="for the results; else they are shown"
    )
    parser.add_argument(
        "--executor", choices=EXECUTORS, default=EXECUTORS[0], help="(default: %(default)s)"
    )
    parser.add_argument("--no-cache", action="store_true", help="neither read nor write the cache")
    add_compile_options(parser)


def run(arguments: Namespace) -> None:
    check_outputs(
        [] if arguments.output is None else [arguments.output], iter_input_files(arguments)
    )
    arrays = read_npz(arguments.inputs) if arguments.inputs else {}
    if len(arguments.entries) > 1:
        raise MemplanError("expected one --entry to run")
    if compiled_file.is_compiled_file(arguments.model):
        reject_compile_options(arguments, "entries", "threads")
        executable = load(
            arguments.model, threads=arguments.threads if arguments.threads != 1 else None
        )
        if not arguments.entries and len(executable.entries) > 1:
            raise MemplanError(
                f"expected --entry, among {', '.join(executable.entries)}", arguments.model
            )
        executable = executable[[*arguments.entries, *executable.entries][0]]
    else:
        executor, cached = arguments.executor, not arguments.no_cache
        executable = Executable(
            compile_with_options(arguments.model, build_options(arguments), executor, {}, cached),
            {},
        )
    signature = executable._required_entry_point.signature
    inputs = zip(_select_inputs(arrays, signature, arguments.inputs), signature.inputs)
    outcome = executable(*(restore_dtype(array, declared.dtype) for array, declared in inputs))
    results = (outcome,) if len(signature.results) == 1 else outcome or ()
    names = signature.result_names
    if len(set(names)) != len(results):
        names = [f"out{position}" for position in range(len(results))]
    if arguments.output:
        write_atomically(arguments.output, _serialize_npz(dict(zip(names, results))))
    else:
        for name, result in zip(names, results):
            write_stdout(f"{name}: {result.dtype} of shape {result.shape}\n{result}\n")


def _select_inputs(arrays: dict[str, Any], signature: Signature, path: str | None) -> list[Any]:
    """Returns the inputs of `signature`, in order, from `arrays`, which were read from `path`."""
    count = len(signature.inputs)
    names = signature.input_names or signature.argument_names
    names = names if len(names) == count else ("",) * count
    if len(set(names)) == count > 0 and all(name in arrays for name in names):
        return [arrays[name] for name in names]
    candidate_names = list(arrays)
    if (
        len(candidate_names) > count
    ):  # a file may hold the expected results too, named as `-o` names them
        results = signature.result_names
        candidate_names = [
            name
            for name in candidate_names
            if name in names or not (re.fullmatch(r"out\d+", name) or name in results)
        ]
    if len(candidate_names) != count:
        got = f"{len(arrays)} ({', '.join(arrays)})" if path else "no --inputs"
        raise MemplanError(f"expected {count} arrays for @{signature.name}, got {got}", path)
    for name in candidate_names:
        if name in signature.bound_names and name not in names:
            raise MemplanError(
                f"expected an array for each input of @{signature.name}, got {name!r}, which is "
                "bound as a weight, a param or state: rename it if it is meant for an input",
                path,
            )
    matches = match_arrays(candidate_names, dict(enumerate(names)))
    return [arrays[matches[index]] for index in range(count)]


def _serialize_npz(arrays: dict[str, Any]) -> bytes:
    """Returns `arrays` as an `.npz` archive.

    `np.savez` would mistake a result named "file" for its own parameter, and store a timestamp.
    """
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)
    return content.getvalue()
