"""Checks that the parser's fast path for repeated ops gives the same IR as its general path."""

import pytest
from support.paths import TESTS_DIRECTORY

import memplan
from memplan.dialects.standard import parser, repeated_ops

MODELS = TESTS_DIRECTORY / "models"
ADD_TEMPLATE = """%{out} = linalg.generic {{indexing_maps = [#id, #id], \
iterator_types = ["parallel"]}} ins(%{x} : tensor<4xf32>) outs(%e : tensor<4xf32>) {{
^bb0(%in: f32, %out: f32):
  %{sum} = arith.addf %in, %{term} : f32
  linalg.yield %{sum} : f32
}} -> tensor<4xf32>
"""


def format_program(*ops):
    return f"""#id = affine_map<(i) -> (i)>
func.func @main(%x: tensor<4xf32>, %a: f32, %b: f32, %wide: f64) {{
%e = tensor.empty() : tensor<4xf32>
{"".join(ops)}func.return
}}"""


def format_add(out, x="x", term="a", sum="s"):
    return ADD_TEMPLATE.format(out=out, x=x, term=term, sum=sum)


def parse_and_describe(text):
    """Returns the printed IR and the op locations of `text`, or the parse error's message."""
    try:
        module = memplan.parse(text)
    except memplan.MemplanError as error:
        return str(error)
    return str(module), [op.location for op in module.walk()]


@pytest.mark.parametrize("name", ["mobilenetv2", "bert_dynamic"])
def test_fast_path_preserves_model_names_and_locations(name, monkeypatch):
    text, original_make, results = (
        (MODELS / f"{name}.mlir").read_text(),
        repeated_ops.OpTemplateCache.instantiate,
        [],
    )
    monkeypatch.setattr(
        repeated_ops.OpTemplateCache,
        "instantiate",
        lambda *arguments: results.append(original_make(*arguments)) or results[-1],
    )
    fast_result = parse_and_describe(text)
    assert sum(bool(result and result[0].regions) for result in results) > 20
    monkeypatch.setattr(parser, "match_op_text", lambda *_: None)
    assert fast_result == parse_and_describe(text)


@pytest.mark.parametrize(
    "second_op",
    [
        format_add("r", x="first", term="b", sum="t"),
        format_add("r", term="in"),
        format_add("r", term="wide"),
        format_add("r", term="missing"),
        format_add("r", term="s"),
        format_add("r", sum="a"),
        format_add("r", sum="r"),
        format_add("first"),
        format_add("r", term="late") + "%late = arith.addf %a, %b : f32\n",
        "%p = arith.subf %a, %b : f32\n%q = arith.subf %b, %b : f32\n",
        "%p = arith.negf %a : f32\n%q = arith.negf %p : f32\n%r = arith.negf %r : f32\n",
        "%p = arith.negf %a : f32\n%q = arith.negf %b : f32\nloc(unknown)\n",
    ],
)
def test_fast_path_matches_general_path_on_similar_op(second_op, monkeypatch):
    text = format_program(format_add("first"), second_op, format_add("last"))
    fast_result = parse_and_describe(text)
    monkeypatch.setattr(parser, "match_op_text", lambda *_: None)
    assert fast_result == parse_and_describe(text)
