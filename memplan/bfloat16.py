"""NumPy's dtype for `bf16`. `ml_dtypes` takes half a second to import, so it is imported lazily."""

from importlib import import_module
from typing import Any

import numpy as np


def load_bfloat16_dtype() -> np.dtype[Any]:
    return np.dtype(import_module("ml_dtypes").bfloat16)


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ == "bfloat16"
