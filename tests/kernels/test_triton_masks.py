"""Masks and dropout in the Triton kernels: on a GPU, or else in the interpreter."""

import random

import pytest
import torch

from sp_attn import SPAttention
from sp_attn.backends import select
from sp_attn.call.admission import forget_calls
from sp_attn.plan import ragged
from tests import oracle
from tests.random_masks import KINDS, USES, of_causal_blocks, random_mask, use

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE, HEAD_DIM = (torch.bfloat16, 128) if DEVICE == "cuda" else (torch.float32, 16)


def draw(q_len, kv_len):
    generator = torch.Generator().manual_seed(0)
    shapes = ((q_len, 2), (kv_len, 1), (kv_len, 1), (q_len, 2))
    return [torch.randn(1, *shape, HEAD_DIM, generator=generator).to(DEVICE, DTYPE) for shape in shapes]


def with_gradients(attention, *tensors):
    *leaves, dout = (x.detach().requires_grad_() for x in tensors)
    out = attention(*leaves)
    return [x.cpu().double() for x in (out.detach(), *torch.autograd.grad(out, leaves, dout))]


def assert_close(got, expected):
    slack = 8 * max(torch.finfo(DTYPE).eps, 1e-6)
    torch.testing.assert_close(got, expected, rtol=slack, atol=slack)


def assert_follows(mask, visible, backend):
    tensors = draw(*visible.shape)
    got = with_gradients(lambda *qkv: SPAttention(backend=backend)(*qkv, mask=mask), *tensors)
    in_float64 = (x.cpu().double() for x in tensors)
    assert_close(got, with_gradients(lambda *qkv: oracle.plain_attention(*qkv, visible)[0], *in_float64))


@pytest.mark.parametrize("seed", range(8))
def test_random_masks(seed):
    rng, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    q_len = rng.randint(70, 200)
    assert_follows(*random_mask(rng, kind, q_len, q_len if seed < 6 else rng.randint(70, 200)), "triton")


@pytest.mark.parametrize("name", [*USES, "stairs", "scattered"])
def test_a_dense_and_a_ragged_kernel_share_a_mask(monkeypatch, request, name):
    monkeypatch.setitem(select._RAGGED_BY_DEVICE, DEVICE, ("triton",))
    monkeypatch.setattr(ragged, "DENSE_SIDE", 24)
    monkeypatch.setattr(ragged, "MERGED_ROW_COST", 0)
    monkeypatch.setattr(ragged, "CALL_COST", 0)
    forget_calls()
    request.addfinalizer(forget_calls)
    if name in USES:
        mask, visible = use(name, 13)
    else:
        mask, visible = (
            of_causal_blocks(150, 7) if name == "stairs" else random_mask(random.Random(1), "function", 99, 99)
        )
    assert_follows(mask, visible, "auto")


@pytest.mark.parametrize("causal", [False, True])
def test_dropout_keeps_the_weights_that_plain_maths_keeps(causal):
    def attention(backend):
        torch.manual_seed(0)
        return SPAttention(backend=backend, causal=causal, dropout_p=0.25)

    tensors = draw(150, 170)
    got = with_gradients(attention("triton"), *tensors)
    assert_close(got, with_gradients(attention("reference"), *(x.double() for x in tensors)))
