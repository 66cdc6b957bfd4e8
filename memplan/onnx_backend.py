"""memplan as an ONNX backend, so that ONNX's own tests and tools can run it.

import memplan.onnx_backend as backend
(y,) = backend.prepare(model).run([x])
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

import memplan
from memplan.errors import MemplanError
from memplan.frontend.onnx.converters import NEWEST_OPSETS, NotConstantError
from memplan.frontend.onnx.reader import list_graph_inputs

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _PreparedModel(base.BackendRep):
    """A compiled model. It is recompiled when an input that must be constant, such as axes,
    changes.
    """

    def __init__(self, model: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        self._model, self._options = model, {"cache": False, **options}
        self._input_names = [value.name for value in list_graph_inputs(model.graph)]
        self._result_type = base.namedtupledict(
            "Outputs", [output.name for output in model.graph.output]
        )
        self._constant_inputs: list[str] = []
        self._latest: tuple[Any, Any] = (None, None)
        """The key of the constant inputs' values, and the executable that was compiled for them."""
        self._compile({})

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Runs the model. `inputs` is a list or a dictionary of arrays, or a single array."""
        if not isinstance(inputs, Mapping):
            arrays = list(inputs) if isinstance(inputs, Sequence) else [inputs]
            inputs = (
                dict(zip(self._input_names, arrays))
                if len(arrays) == len(self._input_names)
                else {}
            )
        if missing := [name for name in self._input_names if name not in inputs]:
            raise MemplanError(f"expected one array for each of the inputs {', '.join(missing)}")
        arguments = {name: np.asarray(inputs[name]) for name in self._input_names}
        while self._latest[0] != _compute_params_key(
            params := {name: arguments[name] for name in self._constant_inputs}
        ):
            self._compile(params)
        results = self._latest[1](
            *(arguments[name] for name in self._input_names if name not in params), **kwargs
        )
        return self._result_type(*(results if isinstance(results, tuple) else [results]))

    def _compile(self, params: dict[str, Any]) -> None:
        """Compiles with `params` bound, or records which further inputs must be constant."""
        try:
            self._latest = (
                _compute_params_key(params),
                memplan.compile(self._model, params=params, **self._options),
            )
        except NotConstantError as error:
            if not set(error.inputs) - set(self._constant_inputs):
                raise
            self._constant_inputs = sorted({*self._constant_inputs, *error.inputs})


def _compute_params_key(params: Mapping[str, Any]) -> Any:
    return [(name, array.dtype, array.shape, array.tobytes()) for name, array in params.items()]


class Backend(base.Backend):
    """The ONNX backend. It passes keyword arguments to `memplan.compile`."""

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> base.BackendRep:
        if not cls.supports_device(device):
            raise MemplanError(f"expected the device CPU, but got {device}")
        return _PreparedModel(model, kwargs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...] | None:
        del outputs_info  # output types are inferred from the inputs
        helper, names = onnx.helper, list(filter(None, node.input))
        arguments = dict(zip(names, map(np.asarray, inputs)))
        input_infos = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in arguments.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        opsets = {node.domain: NEWEST_OPSETS.get(node.domain, 1)}
        opsets[""] = kwargs.pop("opset_version", onnx.defs.onnx_opset_version())
        model = helper.make_model(
            helper.make_graph([node], "node", input_infos, outputs),
            opset_imports=[helper.make_opsetid(*opset) for opset in opsets.items()],
        )
        return cls.run_model(model, arguments, device, **kwargs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"


is_compatible, supports_device = Backend.is_compatible, Backend.supports_device
prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
