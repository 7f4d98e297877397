"""`SPAttention` on one process: its errors, and what needs no second rank."""

import copy
import os
import pickle
import sys
import types
from dataclasses import replace

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sp_attn import Layout, Link, Links, SkipSoftmax, SPAttention, UnsupportedError
from sp_attn.backends import fa2, fa3, select
from sp_attn.backends.base import Feature, KernelParams
from sp_attn.plan.geometry.blocks import Block
from tests import oracle
from tests.launching import python

X = torch.zeros(1, 6, 4, 8)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"strategy": "rings"}, ValueError, "unknown strategy 'rings'; use one of 'auto', 'ulysses'"),
        ({"backend": "flash"}, ValueError, "unknown backend 'flash'; use one of 'auto', 'fa3'"),
        ({"strategy": "hybrid"}, ValueError, "needs ulysses_degree"),
        ({"strategy": "hybrid", "ulysses_degree": 0}, ValueError, "ulysses_degree must be 1 or more"),
        ({"strategy": "ring", "ulysses_degree": 1}, ValueError, "ulysses_degree belongs to strategy='hybrid'"),
        ({"window_size": 4}, ValueError, "window_size must be"),
        ({"window_size": (-2, 0)}, ValueError, r"window_size must be \(left, right\)"),
        ({"softmax_scale": 0}, ValueError, "softmax_scale must be a positive"),
        ({"softcap": float("nan")}, ValueError, "softcap must be a positive"),
        ({"timeout": -1}, ValueError, "timeout must be a positive"),
        ({"causal": "no"}, TypeError, "causal must be True or False"),
        ({"group": "sp"}, TypeError, "group must be a ProcessGroup"),
        ({"links": "nvlink"}, TypeError, "links must be a Links"),
        ({"skip_softmax": 0.1}, TypeError, "skip_softmax must be a SkipSoftmax"),
        ({"skip_softmax": SkipSoftmax(target_sparsity=0.5)}, ValueError, "no skip-softmax calibration"),
        ({"skip_softmax": SkipSoftmax(0.1), "window_size": (4, 0)}, UnsupportedError, "not support window_size"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        SPAttention(**options)


@pytest.mark.parametrize("strategy", ["ring", "gather"])
@pytest.mark.parametrize(
    "skip", [SkipSoftmax(0.1), SkipSoftmax(target_sparsity=0.5), SkipSoftmax(0.1, disabled_until_timestep=0.5)]
)
def test_skip_softmax_is_refused_under_ring_at_construction(strategy, skip):
    with pytest.raises(UnsupportedError, match=r"ring sequence parallelism.*Use strategy='ulysses'"):
        SPAttention(strategy=strategy, skip_softmax=skip)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"q": X[0]}, "q must have 4 dimensions"),
        ({"k": X.half()}, "must share one dtype"),
        ({"q": X.int(), "k": X.int(), "v": X.int()}, "must share one dtype of float16"),
        (dict.fromkeys("qkv", X.to("meta")), "none is tried on a meta device"),
        ({"v": X.to("meta")}, "must be on one device"),
        ({"q": X.expand(2, -1, -1, -1)}, "same batch size"),
        ({"v": X[:, :5]}, "same numbers of tokens and heads"),
        ({"q": X[..., :4]}, "same head_dim"),
        ({"k": X[:, :, :3], "v": X[:, :, :3]}, "4 heads must be a multiple of the 3"),
        ({"q": X[:, :, :0]}, "must be 1 or more"),
        ({"layout": Layout.contiguous(7)}, r"q has 6 tokens .* layout.shard\(q\)"),
        ({"q": X[:, :2], "layout": Layout.contiguous(2)}, "k has 6 tokens .* need kv_layout"),
        ({"key_mask": torch.ones(1, 6)}, "key_mask must have dtype bool"),
        ({"key_mask": torch.ones(1, 7, dtype=torch.bool)}, r"key_mask must be \[batch, local keys\] = \[1, 6\]"),
        ({"key_mask": torch.ones(1, 1, 6, 6, dtype=torch.bool)}, "key_mask must be"),
        ({"cu_seqlens": [0, 5]}, "cu_seqlens ends at 5"),
        ({"cu_seqlens": [0, 4, 3, 6]}, "cu_seqlens must never decrease"),
        ({"cu_seqlens": []}, "cu_seqlens must run from 0"),
        ({"cu_seqlens": torch.tensor([False, True])}, "cu_seqlens must be a flat sequence of integers"),
        ({"cu_seqlens": torch.tensor([0.0, 6.0])}, "cu_seqlens must be a flat sequence of integers"),
        ({"cu_seqlens": [0, 6], "kv_layout": Layout.contiguous(6)}, "cu_seqlens cannot be used with kv_layout"),
        ({"sinks": torch.zeros(3)}, r"sinks must be a floating-point tensor \[4\]"),
        ({"gate": X}, "gate belongs to video sparse attention"),
        ({"timestep": 0.5}, "timestep only drives the gate of skip_softmax"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        SPAttention()(**{"q": X, "k": X, "v": X, **arguments})


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"backend": "torch", "softcap": 5}, {}, "(?s)does not support softcap.*would work: .*'reference'"),
        ({"backend": "cudnn"}, {"key_mask": torch.ones(1, 6, dtype=torch.bool)}, r"attn_mask \(key_mask\)"),
        ({"backend": "fa3", "causal": True}, {"key_mask": torch.ones(1, 6, dtype=torch.bool)}, "together with causal"),
        ({"backend": "fa2"}, {}, "(?s)runs on cuda, not on cpu.*would work: .*'torch'"),
        ({"backend": "torch", "skip_softmax": SkipSoftmax(0.1)}, {}, "does not support skip_softmax"),
        ({"skip_softmax": SkipSoftmax(0.1)}, {"q": X.clone().requires_grad_()}, "skip_softmax has no backward"),
        ({"skip_softmax": SkipSoftmax(0.1)}, {"cu_seqlens": [0, 2, 6]}, "does not support cu_seqlens"),
    ],
)
def test_refusals_say_what_would_work(options, arguments, message):
    with pytest.raises(UnsupportedError, match=message):
        SPAttention(**options)(**{"q": X, "k": X, "v": X, **arguments})


@pytest.mark.parametrize("name", ["attn_mask", "traced_gradients"])
def test_explain_takes_only_the_arguments_of_a_call(name):
    q = torch.zeros(1, 4, 2, 8)
    with pytest.raises(TypeError, match=rf"explain\(\) has no argument '{name}'.*key_mask"):
        SPAttention().explain(q, q, q, **{name: 1})


def test_a_gate_needs_a_timestep_and_is_dense_above_it():
    q, k, v = torch.randn(3, 1, 600, 1, 16, generator=torch.Generator().manual_seed(0))
    attention = SPAttention(skip_softmax=SkipSoftmax(threshold=50.0, disabled_until_timestep=0.6))
    dense = oracle.plain_attention(q, k, v, torch.tensor(True))[0]
    torch.testing.assert_close(attention(q, k, v, timestep=0.9), dense)
    first_tile_only = oracle.plain_attention(q, k[:, :128], v[:, :128], torch.tensor(True))[0]
    assert (attention(q, k, v, timestep=0.3) - first_tile_only).abs().median() < 1e-6
    with pytest.raises(ValueError, match="each call needs timestep"):
        attention(q, k, v)


def test_a_hybrid_degree_is_checked_when_the_group_is_known():
    with pytest.raises(ValueError, match=r"ulysses_degree=2 must divide the group's size, 1; use one of \[1\]"):
        SPAttention(strategy="hybrid", ulysses_degree=2)(X, X, X)


def test_a_launch_without_a_process_group_is_not_taken_for_one_rank(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    attention, layout = SPAttention(), Layout.contiguous(6)
    for use in (lambda: attention(X, X, X), layout.positions):
        with pytest.raises(RuntimeError, match="init_process_group"):
            use()


def test_modules_copy_and_do_not_take_new_options():
    attention = SPAttention(causal=True, links=Links(inter=Link(1e-5, 1e9)))
    v = torch.arange(6.0)[None, :, None, None].expand_as(X)
    for twin in (copy.deepcopy(attention), pickle.loads(pickle.dumps(attention))):
        torch.testing.assert_close(twin(X, X, v), v / 2)
    with pytest.raises(AttributeError, match="causal is fixed"):
        attention.causal = False


def test_a_changed_tensor_of_boundaries_is_read_again():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, boundaries = (
        torch.zeros(1, 6, 1, 128, dtype=torch.bfloat16, device=device),
        torch.tensor([0, 2, 6], device=device),
    )
    for first in (2, 4):
        boundaries[1] = first
        _, lse = SPAttention()(x, x, x, cu_seqlens=boundaries, return_lse=True)
        assert lse.exp().round().flatten().tolist() == [first] * first + [6 - first] * (6 - first)


def test_derivatives_that_do_not_exist_are_refused():
    x = X.clone().requires_grad_()
    with pytest.raises(UnsupportedError, match="no second derivative"):
        torch.autograd.grad(SPAttention()(x, x, x).sum(), x, create_graph=True)
    with forward_ad.dual_level(), pytest.raises(UnsupportedError, match="no forward-mode derivative"):
        SPAttention()(X, X, forward_ad.make_dual(X, X + 1))


def test_an_output_whose_gradient_is_undefined_counts_as_zero():
    class Drop(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: None)

    x = torch.randn(1, 6, 4, 8, requires_grad=True)
    Drop.apply(SPAttention()(x, x, x)).sum().backward()
    assert torch.equal(x.grad, X)


def test_autocast_is_followed():
    q = torch.randn(1, 6, 2, 8, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        out = SPAttention()(q, q, q.bfloat16())
    out.sum().backward()
    assert (out.dtype, q.grad.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize(
    ("options", "masked", "value_dim"),
    [({"causal": True}, True, 8), ({"window_size": (2000, 1500)}, True, 8), ({"softcap": 3}, False, 8), ({}, False, 4)],
)
def test_no_cpu_path_builds_a_tokens_by_tokens_tensor(options, masked, value_dim):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.elements = max([self.elements] + [x.numel() for x in tree_leaves(result) if torch.is_tensor(x)])
            return result

    q = torch.randn(1, 4096, 1, 8, requires_grad=True)
    with Largest() as largest:
        mask = torch.rand(1, 4096) < 0.5 if masked else None
        SPAttention(**options)(q, q, q[..., :value_dim], key_mask=mask).sum().backward()
    assert 4096 * 8 <= largest.elements <= 4096 * 256


def test_a_kernel_library_that_returns_no_lse_is_refused(monkeypatch):
    stand_in = types.SimpleNamespace(_flash_attn_forward=lambda q, *_, **__: q)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", stand_in)
    kernel = fa3.BACKENDS[0].kernel((Block(0, 6, 0, 6),), KernelParams(X.device, X.dtype, 2, 4, 4, 8, 8, 1.0))
    x = X.expand(2, -1, -1, -1)  # a batch of two unpacks like a pair
    with pytest.raises(RuntimeError, match="returns no LSE"):
        kernel.forward(x, x, x, None)


def test_a_flash_attn_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", types.SimpleNamespace(__version__="2.6.3"))
    monkeypatch.setitem(sys.modules, "flash_attn.flash_attn_interface", types.SimpleNamespace())
    assert "2.7 or later is needed" in select.installed(fa2.BACKENDS[0])


@pytest.mark.parametrize(("error", "count"), [(ImportError("undefined symbol"), 1), (ModuleNotFoundError("fast"), 0)])
def test_auto_warns_of_a_broken_kernel_but_not_of_a_missing_one(monkeypatch, recwarn, error, count):
    def probe(_):
        raise error

    builds = [replace(build, probe=probe) if build.name == "torch" else build for build in select.ALL_BACKENDS]
    monkeypatch.setattr(select, "ALL_BACKENDS", builds)
    chosen = select.select.__wrapped__("auto", select.Needs("cpu", None, torch.float32, 8, 8, Feature.NONE))
    assert chosen.forward.backend.name == "reference"
    assert [str(error) in str(warning.message) for warning in recwarn] == [True] * count


def test_importing_and_calling_load_no_optional_library_and_change_no_setting():
    script = """
import os, sys, torch
before, environment = set(sys.modules), dict(os.environ)
import sp_attn
x = torch.zeros(1, 2, 1, 8)
sp_attn.SPAttention()(x, x, x)
loaded = {name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names
print(sorted(loaded - {"torch"}), environment == dict(os.environ), torch.cuda.is_initialized())
"""
    assert python("-c", script, timeout=120, env=os.environ).stdout == "['sp_attn'] True False\n"


@pytest.mark.parametrize("backend", ["torch", "reference"])
def test_a_row_whose_scores_overflow_has_the_gradients_of_sdpa(backend):
    """Its LSE is -inf although no mask empties it."""
    q, k, v = torch.randn(3, 1, 8, 2, 16, generator=torch.Generator().manual_seed(0))
    q[:, 0, :, 0], k[:, 0, :, 0] = 1e20, -1e20
    q[:, 1:, :, 0] = 0  # the other rows keep ordinary scores
    leaves = [x.requires_grad_() for x in (q, k, v)]
    out = SPAttention(backend=backend, causal=True)(*leaves)
    expected = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in leaves), is_causal=True)
    got, wanted = (torch.autograd.grad(x.sum(), leaves[1:]) for x in (out, expected))
    torch.testing.assert_close(got, wanted)
