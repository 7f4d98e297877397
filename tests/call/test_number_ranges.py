"""Options at the ends of their ranges give the right result, or an error that names them."""

import sys

import pytest
import torch

from sp_attn import Link, SkipSoftmax, SPAttention
from tests import oracle

ON_GPU = torch.cuda.is_available()
# (backend, device, dtype, head dim)
KERNELS = [("auto", "cpu", torch.float32, 16), ("auto", "cpu", torch.bfloat16, 16)]
if ON_GPU:
    KERNELS = [(name, "cuda", torch.bfloat16, 128) for name in ("auto", "triton")]
else:
    KERNELS += [("triton", "cpu", torch.float32, 16)]


@pytest.mark.filterwarnings("ignore:::triton.runtime.interpreter")
@pytest.mark.parametrize(("backend", "device", "dtype", "dim"), KERNELS, ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"softcap": 1e39},
        {"softcap": sys.float_info.max},
        {"softcap": 1e30},
        {"softcap": 1e-36},
        {"softmax_scale": 1e-36},
        {"softmax_scale": 1e-6, "softcap": 1e29},
        {"softmax_scale": 1e6, "softcap": 1e-29},
        {"window_size": (sys.maxsize, 10**30)},
        {"window_size": (2**31, 2)},
        {"window_size": (2, 2**32)},
    ],
    ids=str,
)
def test_an_extreme_option_gives_the_right_result(backend, device, dtype, dim, options):
    torch.manual_seed(0)
    *inputs, dout = torch.randn(4, 1, 40, 2, dim).to(device, dtype)
    leaves = [x.clone().requires_grad_() for x in inputs]
    out = SPAttention(backend=backend, **options)(*leaves)
    got = [out, *torch.autograd.grad(out, leaves, dout)]

    leaves = [x.cpu().double().requires_grad_() for x in inputs]
    visible = oracle.visibility(40, 40, window=[min(side, 40) for side in options.get("window_size", (-1, -1))])
    softcap = min(options.get("softcap", 0.0), 1e100)  # float64's own gradient overflows near its largest number
    out, _ = oracle.plain_attention(*leaves, visible, options.get("softmax_scale"), softcap)
    exact = [out, *torch.autograd.grad(out, leaves, dout.cpu().double())]
    torch.testing.assert_close([x.cpu().double() for x in got], exact, rtol=0, atol=3 * oracle.epsilon(dtype))


@pytest.mark.parametrize(
    "options",
    [
        {"softcap": 1e-46},
        {"softcap": 5e-324},
        {"softmax_scale": 1e-46},
        {"softmax_scale": 1e39},
        {"softmax_scale": 10**400},
        {"softcap": 10**400},
        {"softmax_scale": 1e-30, "softcap": 1e20},
        {"softmax_scale": 1e6, "softcap": 1e-36},
    ],
    ids=lambda options: str(options)[:45],
)
def test_a_number_that_fp32_cannot_work_with_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SPAttention(**options)


def test_a_huge_scale_is_right_on_the_cpu_and_refused_on_a_gpu():
    q, k, v = torch.randn(3, 1, 40, 2, 16, generator=torch.Generator().manual_seed(0))
    attention = SPAttention(softmax_scale=1e20)
    hardest = torch.einsum("bqhd,bkhd->bqhk", q, k).argmax(3, keepdim=True)
    torch.testing.assert_close(attention(q, k, v), v.take_along_dim(hardest, 1))
    if ON_GPU:
        with pytest.raises(ValueError, match="softmax_scale may be at most"):
            attention(q.cuda(), k.cuda(), v.cuda())


def test_an_integer_beyond_floats_is_no_threshold():
    with pytest.raises(ValueError, match="threshold"):
        SkipSoftmax(threshold=10**400)


@pytest.mark.parametrize(("latency", "bandwidth"), [(1e308, 1e9), (0, 5e-324)])
def test_a_link_whose_times_would_overflow_is_refused(latency, bandwidth):
    with pytest.raises(ValueError, match="a link needs a latency of at most"):
        Link(latency, bandwidth)
