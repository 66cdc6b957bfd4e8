"""Converts PyTorch tensors to arrays, and detects aliases. It imports neither PyTorch nor xDSL."""

import sys
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from memplan.bfloat16 import load_bfloat16_dtype


def convert_tensor_to_array(tensor: Any) -> np.ndarray:
    """Returns a NumPy array that shares the memory of `tensor`, if that is on the CPU."""
    tensor, torch = tensor.detach().cpu(), sys.modules["torch"]
    if tensor.dtype != torch.bfloat16:
        return tensor.numpy()
    return tensor.view(torch.int16).numpy().view(load_bfloat16_dtype())


def collect_program_tensors(program: Any) -> dict[str, Any]:
    """Returns the parameters, buffers and constants of the `ExportedProgram` `program`."""
    return {**program.state_dict, **program.constants}


def compute_alias_key(tensor: Any) -> Hashable:
    """Returns a key that is equal for tensors that are the same view of the same memory."""
    return tensor.data_ptr() or id(tensor), tuple(tensor.shape), tensor.stride(), tensor.dtype


def compute_alias_groups(sources: Mapping[str, Any]) -> list[int]:
    """Returns a group index for each tensor of each exported program. Aliases share an index."""
    programs = (source for source in sources.values() if hasattr(source, "graph_signature"))
    identities = (
        compute_alias_key(tensor)
        for program in programs
        for tensor in collect_program_tensors(program).values()
    )
    group_indices: dict[Hashable, int] = {}
    return [group_indices.setdefault(key, len(group_indices)) for key in identities]
