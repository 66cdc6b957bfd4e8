"""PyTorch's buffers as state, and `torch.cond`, against PyTorch itself."""

import copy

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch.export import Dim, export

import memplan
from memplan import MemplanError

ROWS = 512


class Stateful(torch.nn.Module):
    def __init__(self, step, dtype=torch.float32):
        super().__init__()
        self.step = step
        self.register_buffer("cache", torch.randn(2, 3, ROWS, 16).to(dtype))
        self.register_buffer("length", torch.tensor(0))

    def forward(self, x):
        return self.step(self, x)


def advance_positions(m, x):
    positions = m.length + torch.arange(x.shape[-2])
    m.length += x.shape[-2]
    return positions


def copy_rows(m, x):
    return m.cache.index_copy_(2, advance_positions(m, x), x.to(m.cache.dtype)).float().sum(2)


def assign_layer_rows(m, x):
    m.cache[1][:, advance_positions(m, x)] = x[0]
    return m.cache.sum(2)


def assign_dynamic_slice(m, x):
    start = m.length.item()
    torch._check(start >= 0)
    torch._check(start + x.shape[2] <= ROWS)
    m.cache[:, :, start : start + x.shape[2]] = x
    m.length += x.shape[2]
    return m.cache.sum(2)


def add_to_static_slice(m, x):
    m.cache[0, :, 3:7] += x[1]
    return m.cache.sum(2)


def accumulate(m, x):
    before = m.cache.sum(2)
    m.cache += x.sum(2, keepdim=True)
    return before


def shift_cache(m, x):
    old = m.cache[:, :, :4].clone()
    m.cache.copy_(torch.cat([m.cache[:, :, 4:], x], 2))
    return old


def create_attention_step(masking):
    def step(m, x):
        positions = advance_positions(m, x)
        cache = m.cache.index_copy_(2, positions, x.to(m.cache.dtype)).float()
        mask = torch.arange(ROWS) <= positions[:, None]
        if masking is None:
            return torch.nn.functional.scaled_dot_product_attention(
                x, cache, cache, mask[None, None]
            )
        return masking(x @ cache.mT / 4, mask).softmax(-1) @ cache

    return step


def compile_and_compare(module, counts=(4, 4, 4), dynamic=False, **options):
    shapes = [{2: Dim("n", max=256)}] if dynamic else None
    program = export(copy.deepcopy(module), (torch.zeros(2, 3, 4, 16),), dynamic_shapes=shapes)
    exe = memplan.compile(program, **options)
    for count in counts:
        x = torch.randn(2, 3, count, 16)
        np.testing.assert_allclose(exe(x.numpy()), module(x), rtol=1e-5, atol=2e-3)
    return exe


@pytest.mark.parametrize(
    "step", [copy_rows, assign_layer_rows, assign_dynamic_slice, add_to_static_slice, accumulate]
)
def test_buffer_is_updated_in_place(step):
    exe = compile_and_compare(module := Stateful(step))
    assert module.cache.nbytes <= exe.state_bytes <= module.cache.nbytes + 8
    assert exe.arena_bytes < module.cache.nbytes / 16


@pytest.mark.parametrize("executor", ["graph", "debug"])
def test_overlapping_shift_of_a_buffer(executor):
    compile_and_compare(Stateful(shift_cache), executor=executor)


@pytest.mark.parametrize(
    ("masking", "dtype"),
    [
        (None, torch.float32),
        (None, torch.float16),
        (lambda scores, mask: scores.masked_fill(~mask, -torch.inf), torch.float32),
        (lambda scores, mask: scores + torch.where(mask, 0, torch.finfo().min), torch.float32),
        (lambda scores, mask: scores + torch.where(mask, 0, -1e9), torch.float32),
    ],
)
def test_attention_skips_masked_rows_and_streams_its_scores(masking, dtype):
    module = Stateful(create_attention_step(masking), dtype)
    program = export(module, (torch.zeros(2, 3, 4, 16),), dynamic_shapes=[{2: Dim("n", max=256)}])
    reference = copy.deepcopy(module)
    module.cache[:, :, 300:] = torch.nan  # PyTorch would multiply these by zero
    exe = memplan.compile(program)
    for count in 37, 1, 200:
        x = torch.randn(2, 3, count, 16)
        np.testing.assert_allclose(exe(x.numpy()), reference(x), atol=1e-4)
    assert exe.arena_bytes < 2 * 3 * 256 * ROWS * 4 / 2


def test_rejected_call_keeps_the_state():
    exe = compile_and_compare(module := Stateful(copy_rows), counts=(256, 250), dynamic=True)
    with pytest.raises(MemplanError, match="out of range for dimension 2, whose size is 512"):
        exe(np.ones((2, 3, 7, 16), "f"))
    np.testing.assert_allclose(
        exe(np.zeros((2, 3, 1, 16), "f")), module(torch.zeros(2, 3, 1, 16)), rtol=1e-5, atol=2e-3
    )


def test_a_later_lookup_is_checked_before_the_first_write():
    class LookupAfterWrite(Stateful):
        def forward(self, x, index):
            return copy_rows(self, x) + torch.arange(32.0).view(2, 16)[index]

    module, x = LookupAfterWrite(None), torch.ones(2, 3, 4, 16)
    exe = memplan.compile(export(copy.deepcopy(module), (x, torch.tensor([0]))))
    with pytest.raises(MemplanError, match="out of range"):
        exe(2 * x.numpy(), np.array([2]))
    np.testing.assert_allclose(
        exe(x[:, :, :4].numpy() * 0, np.array([1])),
        module(x * 0, torch.tensor([1])),
        rtol=1e-5,
        atol=2e-3,
    )


def test_a_buffer_that_one_program_writes_and_another_reads():
    writer, x = Stateful(accumulate), torch.randn(2, 3, 4, 16)
    reader = Stateful(lambda m, x: m.cache.sum(2))
    reader.cache = writer.cache
    exe = memplan.compile({"write": export(writer, (x,)), "read": export(reader, (x,))})
    exe["write"](x.numpy())
    np.testing.assert_allclose(
        exe["read"](x.numpy()), writer.cache.sum(2) + ROWS * x.sum(2), rtol=1e-3, atol=1e-2
    )


def test_cond():
    class Branching(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 8)

        def forward(self, x):
            def run_nested_cond(x):
                return torch.cond(x.max() > 2, lambda x: x * 3, lambda x: x.cos(), (x,))

            y = torch.cond(x.sum() > 0, run_nested_cond, lambda x: self.layer(x).relu(), (x + 1,))
            return torch.cond(x.shape[0] > 3, torch.neg, torch.tanh, (y,)) + x

    module = Branching()
    exe = memplan.compile(
        export(module, (torch.ones(3, 8),), dynamic_shapes=[{0: Dim("n", max=9)}])
    )
    for rows, value in (2, 0.5), (5, 4.0), (4, -3.0):
        x = torch.full((rows, 8), value)
        np.testing.assert_allclose(exe(x.numpy()), module(x).detach(), atol=1e-5)


def test_a_model_in_bfloat16():
    layers = (
        torch.nn.Linear(64, 64),
        torch.nn.GELU(),
        torch.nn.LayerNorm(64),
        torch.nn.Linear(64, 8),
    )
    module, x = torch.nn.Sequential(*layers).bfloat16(), torch.randn(5, 64).bfloat16()
    exe = memplan.compile(export(module, (x,)))
    y = exe(x.float().numpy().astype("bfloat16"))
    np.testing.assert_allclose(y.astype("f"), module(x).detach().float(), atol=0.02)
    assert exe.plan.weight_bytes < 3 * 64 * 72
