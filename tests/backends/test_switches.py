"""PyTorch's process-wide switches steer the choice of kernels, also when they flip between equal calls."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from sp_attn import SPAttention, UnsupportedError
from sp_attn.backends import reference, select
from sp_attn.backends.base import Feature

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@contextmanager
def deterministic_algorithms(warn_only=False):
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def switched_off(kernel):
    kernels = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH
    return sdpa_kernel([other for other in kernels if other != kernel])


def kernels_for(x, **options):
    plan = SPAttention(**options).explain(x, x, x)
    return plan.backend, plan.backward_backend


def test_auto_leaves_a_kernel_alone_while_it_is_switched_off():
    x = torch.zeros(1, 6, 2, 8, requires_grad=True)
    assert kernels_for(x) == ("torch", "torch")
    with switched_off(SDPBackend.FLASH_ATTENTION):
        assert kernels_for(x) == ("reference", "reference")
        assert "enable_flash_sdp(False)" in str(SPAttention().explain(x, x, x))
        assert kernels_for(x, backend="torch") == ("torch", "torch")
    assert kernels_for(x) == ("torch", "torch")


@pytest.fixture
def asked_to_repeat(monkeypatch):
    """Makes the CPU's `torch` backend unrepeatable. Lists what each backward of `reference` was asked for."""
    asked = []

    class Recording(reference.ReferenceKernel):
        def backward(self, *arguments):
            asked.append(self.params.deterministic)
            return super().backward(*arguments)

    def changed(build):
        if build.name == "reference":
            return replace(build, kernel=Recording)
        features = build.capabilities.features & ~Feature.DETERMINISTIC_BACKWARD
        return replace(build, capabilities=replace(build.capabilities, features=features))

    monkeypatch.setattr(select, "ALL_BACKENDS", list(map(changed, select.ALL_BACKENDS)))
    return asked


# Choices are remembered by head dim, so each test that changes the backends has one that no other test uses.
@pytest.mark.parametrize(("warn_only", "dim"), [(False, 31), (True, 33)])
def test_deterministic_algorithms_act_as_the_option(asked_to_repeat, warn_only, dim):
    x = torch.zeros(1, 6, 2, dim, requires_grad=True)
    attention = SPAttention()
    for switch in (nullcontext(), deterministic_algorithms(warn_only), nullcontext()):
        with switch:
            attention(x, x, x).sum().backward()
    assert asked_to_repeat == [True]


def test_an_unrepeatable_backend_is_refused_or_warned_of(asked_to_repeat):
    x = torch.zeros(1, 6, 2, 35, requires_grad=True)
    attention = SPAttention(backend="torch")
    with deterministic_algorithms():
        attention(*[x.detach()] * 3)
        with pytest.raises(UnsupportedError, match=r"(?s)use_deterministic_algorithms.*would work: .*'reference'"):
            attention(x, x, x)
    with deterministic_algorithms(warn_only=True), pytest.warns(UserWarning, match="no deterministic backward"):
        attention(x, x, x).sum().backward()
    assert asked_to_repeat == []


@needs_gpu
def test_auto_leaves_cudnn_alone_while_it_is_switched_off():
    is_hopper = torch.cuda.get_device_capability() == (9, 0)  # where our own kernel takes the narrower heads
    x = torch.zeros(1, 256, 2, 256 if is_hopper else 128, dtype=torch.float16, device="cuda", requires_grad=True)
    assert "cudnn" in kernels_for(x) or not is_hopper
    with switched_off(SDPBackend.CUDNN_ATTENTION):
        assert "cudnn" not in kernels_for(x)
        assert kernels_for(x, backend="cudnn") == ("cudnn", "cudnn")


@needs_gpu
@pytest.mark.parametrize(("backend", "masked"), [("auto", False), ("torch", False), ("torch", True)])
def test_gradients_repeat_under_deterministic_algorithms(backend, masked):
    torch.manual_seed(0)
    *inputs, dout = torch.randn(4, 1, 4096, 4, 128, dtype=torch.bfloat16, device="cuda")
    key_mask = torch.rand(1, 4096, device="cuda") < 0.9 if masked else None
    inputs = [x.clone().requires_grad_() for x in inputs]
    attention = SPAttention(backend=backend)

    def gradients():
        return torch.stack(torch.autograd.grad(attention(*inputs, key_mask=key_mask), inputs, dout))

    gradients()
    with deterministic_algorithms():
        first = gradients()
        assert all(torch.equal(first, gradients()) for _ in range(5))
