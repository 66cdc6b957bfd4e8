"""Tests of pooling windows that mostly cover padding, as PyTorch's `ceil_mode` can produce."""

from random import Random

import numpy as np
import pytest
from support.layers import NetworkBuilder, compile_and_check

import memplan


def add_pooling(net, x, name, window, stride, dilation, initial_value):
    sizes = [(size - dilation * (window - 1) - 1) // stride + 1 for size in x.shape[1:]]
    maps = f"c i*{stride}+k*{dilation} j*{stride}+l*{dilation}; k l; c i j"
    inputs = [x, net.emit_empty((window, window))]
    output = net.fill((x.shape[0], *sizes), initial_value)
    return net.emit_generic(maps, inputs, output, f"%r = {name} %out, %a : f32")


@pytest.mark.parametrize("seed", range(40))
def test_result_matches_full_window(seed):
    random, net = Random(seed), NetworkBuilder()
    name = random.choice(["arith.addf", "arith.maximumf", "arith.minimumf", "arith.mulf"])
    padding, dilation = random.randint(5, 14), random.randint(1, 3)
    x = net.pad(net.add_input(2, random.randint(1, 4), 4), padding, random.choice([0, 0, 1, -1, 9]))
    max_window = (x.shape[1] - 1) // dilation + 1
    window = random.choice([max_window, max_window - 1, random.randint(1, max_window)])
    stride = random.choice([1, 2, 30])
    compile_and_check(
        net.build_program(
            add_pooling(net, x, name, window, stride, dilation, random.choice([1, -9]))
        )
    )


def test_padding_is_not_materialized():
    net = NetworkBuilder()
    x = net.pad(net.add_input(2, 7, 7), 300)
    program = net.build_program(add_pooling(net, x, "arith.addf", 607, 607, 1, 0))
    executable = memplan.compile(memplan.parse(program.text), disable=["stream"], cache=False)
    assert executable.arena_bytes <= 2 * 9 * 9 * 4
    expected = net.arrays[0].sum((1, 2), keepdims=True)
    np.testing.assert_allclose(executable(*net.arrays), expected, atol=1e-5)
