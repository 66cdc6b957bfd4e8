"""The flags that `run`, `report` and `build` share with `memplan.compile`."""

import re
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from memplan.compiler.options import EXECUTORS, SWITCHES, WEIGHT_FORMATS, ArchiveParams, Options
from memplan.compiler.source_files import list_model_files
from memplan.errors import MemplanError


class _AppendEntryAction(Action):
    """Collects `entries`, which is empty unless the flag is given."""

    def __call__(self, parser: Any, namespace: Namespace, values: Any, *_: Any, **__: Any) -> None:
        namespace.entries = (*namespace.entries, values)


def add_compile_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("compilation")
    group.add_argument(
        "--entry",
        action=_AppendEntryAction,
        default=Options.entry,
        metavar="NAME",
        help="the function to use (default: %(default)s); may be repeated",
    )
    parser.set_defaults(entries=())
    group.add_argument(
        "--scratchpad", type=int, metavar="BYTES", help="compute on tiles in a space L1 this large"
    )
    group.add_argument(
        "--params",
        metavar="W.npz",
        help="bind these arrays to the inputs of their names, and the others to the last arguments",
    )
    group.add_argument(
        "--max-shape",
        action="append",
        default=[],
        type=_parse_max_shape,
        metavar="ARG=SHAPE",
        help="bound an argument, given by position or name, as in 0=1x512, or a named dimension, "
        "as in length=512; may be repeated",
    )
    group.add_argument(
        "--state",
        action="append",
        default=[],
        type=_parse_state_pair,
        metavar="INPUT=RESULT",
        help="keep this result as that input of the next call; may be repeated",
    )
    group.add_argument(
        "--weights", choices=WEIGHT_FORMATS, help="how contractions store their weights"
    )
    group.add_argument("--threads", type=int, default=1, metavar="N", help="threads for a kernel")
    group.add_argument("--cpu", metavar="NAME", help="an LLVM CPU name; the host's by default")
    group.add_argument("--memory-limit", type=int, metavar="BYTES", help="the largest arena")
    group.add_argument(
        "--disable",
        action="extend",
        default=[],
        type=lambda names: names.split(","),
        metavar="NAMES",
        help=f"optimisations to leave out, among {','.join(SWITCHES)}",
    )


def add_firmware_options(parser: ArgumentParser) -> None:
    """Adds the options of `build` that change the plan, which `report` accepts too."""
    group = parser.add_argument_group("firmware")
    group.add_argument(
        "--target", metavar="TRIPLE", help="such as aarch64-linux-gnu or thumbv7em-none-eabihf"
    )
    group.add_argument(
        "--features",
        default="",
        metavar="LIST",
        help="LLVM features to enable or disable, as in --features=+fp64,-dsp",
    )
    group.add_argument(
        "--donate-inputs", action="store_true", help="let a call overwrite its inputs"
    )


def build_options(arguments: Namespace) -> Options:
    """Returns the compile options for the parsed command line `arguments`."""
    from memplan.frontend.arrays import read_npz

    entries, max_shapes = arguments.entries or (arguments.entry,), dict[Any, Any]()
    for text, shape in arguments.max_shape:
        entry, colon, argument_text = text.partition(":")
        has_entry_prefix = colon and len(entries) > 1 and entry in entries
        shapes, key = (
            (max_shapes.setdefault(entry, {}), _parse_argument_key(argument_text))
            if has_entry_prefix
            else (max_shapes, _parse_argument_key(text))
        )
        if shapes.setdefault(key, shape) != shape:
            raise MemplanError(f"expected one --max-shape for argument {key}, got two that differ")
    return Options(
        entry=entries[0] if len(entries) == 1 else entries,
        state=dict(arguments.state),
        weights=arguments.weights,
        scratchpad=arguments.scratchpad,
        params=ArchiveParams(read_npz(arguments.params)) if arguments.params else {},
        max_shapes=max_shapes,
        threads=arguments.threads,
        cpu=arguments.cpu,
        memory_limit=arguments.memory_limit,
        disable=tuple(arguments.disable),
        donate_inputs=getattr(arguments, "donate_inputs", False),
    )


def iter_input_files(arguments: Namespace) -> Iterator[str | Path]:
    """Yields every file that the command reads, so that no output overwrites one."""
    yield arguments.model
    yield from filter(None, (arguments.params, getattr(arguments, "inputs", None)))
    with suppress(Exception):  # loading the model fails later too, with a better message
        yield from list_model_files(Path(arguments.model))


def _parse_argument_key(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _parse_max_shape(text: str) -> tuple[str, tuple[int, ...]]:
    match = re.fullmatch(r"(.+)=([0-9]+(?:x[0-9]+)*)", text)
    if not match:
        raise ArgumentTypeError(f"expected an argument and a shape, as in 0=1x512, got {text!r}")
    return match[1], tuple(map(int, match[2].split("x")))


def _parse_state_pair(text: str) -> tuple[int | str, int | str]:
    if not (match := re.fullmatch(r"(.+)=(.+)", text)):
        raise ArgumentTypeError(f"expected an input and a result, as in past=present, got {text!r}")
    return _parse_argument_key(match[1]), _parse_argument_key(match[2])


def reject_compile_options(arguments: Namespace, *allowed: str) -> None:
    """Raises if `arguments` sets a compile option other than those in `allowed`, since a compiled
    file has already fixed them.
    """
    add_compile_options(parser := ArgumentParser())
    add_firmware_options(parser)
    for name, default in {
        **vars(parser.parse_args([])),
        "executor": EXECUTORS[0],
        "tradeoff": False,
    }.items():
        if name not in allowed and getattr(arguments, name, default) != default:
            problem = (
                f"--{name.replace('_', '-')} needs the model, and this file is already compiled"
            )
            raise MemplanError(problem, str(arguments.model))
