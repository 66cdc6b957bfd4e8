"""Generated nodes of each version of each ONNX operator, compared with ONNX Runtime."""

import zlib

import numpy as np
from onnx import defs, helper
from support.onnx_models import ModelGenerator, build_model, describe_difference
from support.onnx_nodes import NODE_GENERATORS, get_type_code
from support.onnx_runtimes import run_onnx_runtime

import memplan.onnx_backend
from memplan.compiler.options import SWITCHES

FIRST_OPSET = 7
"""ONNX Runtime has no kernels for the versions that were replaced before it."""
MAX_ATTEMPTS = 30


class VersionedModelGenerator(ModelGenerator):
    """Omits the attributes that the operator lacks at `opset`, and some others to test defaults."""

    def __init__(self, seed, opset, has_non_finite_data):
        super().__init__(seed)
        self.opset, self.dynamic_probability, self.empty_probability = opset, 0, 0
        self.has_non_finite_data = has_non_finite_data

    def make_tensor(self, shape, dtype):
        array = self.make_array(shape, dtype)
        if (
            self.has_non_finite_data
            and array.dtype.kind == "f"
            and array.size
            and self.pick_below(3)
        ):
            array.flat[self.pick_below(array.size)] = self.pick(np.nan, np.inf, -np.inf)
        return self.make_value(array)

    def add_node(self, op, inputs, count=1, before=None, uses=(), **attributes):
        if not defs.has(op, self.opset):
            return None
        if op == "NonZero" and inputs[0].rank == 0:
            return None  # ONNX Runtime's result has one row, and the specification's has none.
        declared = defs.get_schema(op, self.opset).attributes
        kept = {
            name: value
            for name, value in attributes.items()
            if name in declared and (declared[name].required or self.pick_below(4))
        }
        return super().add_node(op, inputs, count, before, uses, **kept)

    def run_references(self, op, model, feeds):
        try:
            return run_onnx_runtime(model, feeds)
        except Exception:  # ONNX Runtime has one exception class for each status code.
            return None


def list_versions(only_changed=False):
    """Lists each operator that has a generator, with the first opset (7 or later) of each version.

    With `only_changed`, lists only versions whose successor differs in more than its element types.
    """

    def describe(schema):
        defaults = {name: str(value.default_value) for name, value in schema.attributes.items()}
        return schema.doc, defaults, len(schema.inputs), len(schema.outputs)

    versions = []
    for op in sorted({op for op, *_ in NODE_GENERATORS if defs.has(op)}):
        opsets = range(FIRST_OPSET, defs.onnx_opset_version() + 1)
        schemas = {opset: defs.get_schema(op, opset) for opset in opsets if defs.has(op, opset)}
        firsts = sorted({max(schema.since_version, FIRST_OPSET) for schema in schemas.values()})
        versions += [
            (op, opset)
            for opset, successor in zip(firsts, [*firsts[1:], firsts[-1]])
            if not schemas[opset].deprecated
            if not only_changed or describe(schemas[opset]) != describe(schemas[successor])
        ]
    return versions


def generate_node(op, opset, seed, has_non_finite_data=False):
    """Returns a model, its inputs and ONNX Runtime's results, or None if it accepts no attempt."""
    gen = VersionedModelGenerator(
        [zlib.crc32(op.encode()), opset, seed], opset, has_non_finite_data
    )
    entries = [entry for entry in NODE_GENERATORS if entry[0] == op]
    for _ in range(MAX_ATTEMPTS):
        _, add_node, dtypes, ranks = gen.pick(*entries)
        shape = [min(gen.pick_size(), 6) for _ in range(gen.pick(*ranks))]
        add_node(gen, op, gen.make_tensor(shape, gen.pick(*dtypes)))
        if gen.nodes:
            values = list(gen.used.values())
            outputs = [
                helper.make_tensor_value_info(result.name, get_type_code(result.dtype), None)
                for result in gen.results
            ]
            feeds = {value.name: value.array for value in values if value.declared is not None}
            model = build_model(gen.nodes, values, outputs, opset)
            return model, feeds, [result.array for result in gen.results]
    return None


def compare_node(op, opset, seed, has_non_finite_data=False):
    """Returns `right`, `wrong`, `refused` or `unanswered` for one node, with a reason."""
    if (generated := generate_node(op, opset, seed, has_non_finite_data)) is None:
        return "unanswered", ""
    model, feeds, expected = generated
    try:
        prepared = memplan.onnx_backend.prepare(
            model, executor="debug", disable=SWITCHES, cache=False
        )
        actual = prepared.run(feeds)
    except memplan.MemplanError as error:
        return "refused", error.message
    problem = describe_difference(actual, expected, is_rounded=op.startswith("QLinear"))
    return ("wrong", problem) if problem else ("right", "")
