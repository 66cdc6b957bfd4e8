"""Resolves the keys of `params`, `max_shapes` and `state` to argument indices."""

from collections.abc import Mapping, Sequence
from typing import Any

from xdsl.dialects import func

from memplan import frontend
from memplan.compiler import signatures
from memplan.compiler.options import ArchiveParams, to_integer
from memplan.dialects.locations import create_error_at
from memplan.frontend.arrays import match_arrays, restore_dtype
from memplan.frontend.model import StateLink


def resolve_argument_keys(
    values: Mapping[Any, Any],
    entry: func.FuncOp,
    names: tuple[str, ...],
    option: str,
    other_valid_keys: Sequence[str] = (),
) -> dict[int, Any]:
    """Returns `values` keyed by argument position. Its keys are positions or members of `names`.

    `option` and `other_valid_keys` are used only in error messages.
    """
    argument_count, by_position = len(entry.args), {}
    for key, value in values.items():
        position = names.index(key) if key in names else to_integer(key)
        if position is None or not 0 <= position < argument_count:
            choices = "".join(
                f" or {name!r}" for name in dict.fromkeys((*names, *other_valid_keys))
            )
            raise create_error_at(
                entry,
                f"expected each key of {option} to be the position of one of the {argument_count} "
                f"arguments of @{entry.sym_name.data}{choices}, got {key!r}",
            )
        if position in by_position or names.count(key) > 1:
            problem = (
                "a second key for it" if position in by_position else "a name of several inputs"
            )
            raise create_error_at(
                entry,
                f"expected one key of {option} for argument {position} of @{entry.sym_name.data}, "
                f"got {key!r}, {problem}: use each argument's position once",
            )
        by_position[position] = value
    return by_position


def match_archive(
    arrays: ArchiveParams, entry: func.FuncOp, model: frontend.Model, names: Sequence[str]
) -> dict[int, Any]:
    """Matches the `arrays` of `--params` to unbound arguments, and returns them by position."""
    function_name = entry.sym_name.data
    weight_names = {*model.param_names.values(), *model.initializer_names}
    arguments = {
        index: names[index] if index < len(names) else ""
        for index in range(len(entry.args))
        if index not in model.params
    }
    for name in arrays:
        if name in weight_names and name not in names:
            raise create_error_at(
                entry,
                f"expected each array of --params to be for an input of @{function_name}, got "
                f"{name!r}, a weight that is stored in the model: change it there, or rename it",
            )
    if len(arrays) > len(arguments):
        problem = f"expected at most {len(arguments)} params for @{function_name}"
        raise create_error_at(entry, f"{problem}, got {len(arrays)}")
    return {
        index: restore_dtype(
            arrays[name], signatures.convert_argument_type(entry, entry.args[index]).dtype
        )
        for index, name in match_arrays(arrays, arguments).items()
    }


def parse_state_links(
    pairs: Mapping[Any, Any], entry: func.FuncOp, model: frontend.Model
) -> list[StateLink]:
    """Resolves the `{input: result}` `pairs` of the `state` option, given by name or position."""
    input_names, result_names, links = model.input_names, model.result_names, []
    result_count = len(entry.function_type.outputs) - sum(
        link.result is not None for link in model.state
    )
    for position, key in resolve_argument_keys(pairs, entry, input_names, "state").items():
        result = (
            result_names.index(key)
            if isinstance(key, str) and key in result_names
            else to_integer(key)
        )
        if result is None or not 0 <= result < result_count:
            choices = "".join(f" or {name!r}" for name in result_names)
            expected = (
                f"the position of one of the {result_count} results of "
                f"@{entry.sym_name.data}{choices}"
            )
            raise create_error_at(
                entry, f"expected each value of state to be {expected}, got {key!r}"
            )
        name = input_names[position] if position < len(input_names) else f"argument {position}"
        links.append(StateLink(name, position, result))
    return links
