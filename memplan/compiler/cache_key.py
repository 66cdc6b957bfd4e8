"""A digest of everything that can change a compiled program. It imports no xDSL and no LLVM."""

import hashlib
import struct
import sys
from collections.abc import Iterator, Mapping, Set
from dataclasses import replace
from typing import Any

import numpy as np

from memplan import hook_usage
from memplan.compiler.installation import compute_installation_digest
from memplan.compiler.options import Options
from memplan.frontend.source_file import ModelSource, SourceFile
from memplan.frontend.torch_tensors import (
    collect_program_tensors,
    compute_alias_groups,
    convert_tensor_to_array,
)

_GENERATED_DIALECTS = (
    *("affine", "arith", "bufferization", "builtin", "cf", "complex", "func", "linalg", "math"),
    *("memory", "memref", "ml_program", "scf", "tensor", "tm_tensor", "vector"),
)
"""The dialects in which a reader or a pass can create ops. Any other must occur in an MLIR source.
"""


class CacheKey:
    """The key of a cache entry. The constructor raises if the result could depend on something
    unhashable.
    """

    def __init__(self, source: object, options: Options, *settings: object) -> None:
        self._files: list[ModelSource] = []
        self._hooks = {
            (function, subject)
            for function, subject in hook_usage.registrations
            if "." not in subject or subject.partition(".")[0] in _GENERATED_DIALECTS
        }
        """The registered hooks that could apply to the source."""
        described_options = vars(replace(options, disable=sorted(options.disable)))
        self._inputs = [self._describe_source(source), described_options, settings, self._hooks]
        self._counters = self._read_counters()
        self.hex_digest = self._compute_digest()

    def is_current(self) -> bool:
        """Whether a build that has just finished used exactly what this key has hashed."""
        return self._counters == self._read_counters() and self.hex_digest == self._compute_digest()

    def _read_counters(self) -> tuple[int, ...]:
        external_file_count = sum(len(file.external_files) for file in self._files)
        return hook_usage.call_count, len(hook_usage.registrations), external_file_count

    def _compute_digest(self) -> str:
        digest = hashlib.sha256(compute_installation_digest())
        for token in _serialize([self._inputs, _probe_float_mode()]):
            digest.update(b"%d:" % len(token))
            digest.update(token)
        return digest.hexdigest()

    def _describe_source(self, source: Any) -> Any:
        """Returns a value for `_serialize`. Files and weights are referenced, not copied."""
        if isinstance(source, Mapping):
            entries = {name: self._describe_source(item) for name, item in source.items()}
            return entries, compute_alias_groups(source)
        if isinstance(source, ModelSource):
            return self._describe_file(source)
        if hasattr(source, "opset_import"):
            return "onnx", hashlib.sha256(source.SerializeToString(deterministic=True)).digest()
        if hasattr(source, "graph_signature"):
            from memplan.compiler.torch_fingerprint import describe_program  # it imports PyTorch

            weights = {
                name: convert_tensor_to_array(tensor)
                for name, tensor in collect_program_tensors(source).items()
            }
            return "torch", describe_program(source), weights, compute_alias_groups({"": source})
        from memplan.compiler.fingerprint import compute_fingerprint  # it imports xDSL

        self._add_hooks_for(text := compute_fingerprint(source))
        return "mlir", hashlib.sha256(text).digest()

    def _describe_file(self, source: ModelSource) -> Any:
        if not source.is_regular:
            raise TypeError("a pipe is not cached")
        self._files.append(source)
        if hook_usage.registrations and source.extension not in (".onnx", ".tflite"):
            self._add_hooks_for(source.read_bytes())
        external_files = [source.open_external(name) for name in source.list_external_locations()]
        return str(source.path), source, external_files  # errors and plans name the file

    def _add_hooks_for(self, mlir_text: bytes) -> None:
        self._hooks.update(
            (function, subject)
            for function, subject in hook_usage.registrations
            if f"{subject.partition('.')[0]}.".encode() in mlir_text
        )


def _serialize(value: Any) -> Iterator[bytes | memoryview]:
    """Yields tokens that identify `value`. `repr` can abbreviate an array or show an address."""
    yield type(value).__qualname__.encode()
    if value is None or type(value) in (bool, int, str, bytes):
        yield ascii(value).encode()
    elif isinstance(value, str):
        yield value.encode(errors="surrogatepass")
    elif isinstance(value, float):
        yield struct.pack("d", value)
    elif isinstance(value, SourceFile):
        yield value.compute_digest()
    elif isinstance(value, Mapping):
        yield from _serialize(list(value.items()))
    elif isinstance(value, Set):
        yield from _serialize(sorted(value))
    elif isinstance(value, list | tuple):
        yield b"%d" % len(value)
        for item in value:
            yield from _serialize(item)
    else:
        array = np.asarray(value, order="C")
        if array.dtype.kind not in "biuf" and array.dtype.str[1:] != "V2":
            raise TypeError(f"cannot hash a {type(value).__name__}")
        yield repr((array.dtype.name, array.dtype.str, array.shape)).encode()
        yield array.reshape(-1).view(np.uint8).data


def _probe_float_mode() -> list[float]:
    """Returns values that reveal the flush-to-zero and rounding modes, which affect folding."""
    smallest, epsilon = sys.float_info.min, sys.float_info.epsilon
    return [smallest / 2 * 2, 1 + epsilon * 0.75, 1 + epsilon / 4, -1 - epsilon / 4]
