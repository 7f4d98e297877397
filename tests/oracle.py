"""Single-device attention, written from the definition and sharing no code with the package."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention


def visibility(queries, keys, causal=False, window=(-1, -1), documents=None):
    """Bool [queries, keys]."""
    row, key = torch.arange(queries)[:, None], torch.arange(keys)[None, :]
    ahead = key - (row + keys - queries)
    visible = torch.ones(queries, keys, dtype=torch.bool)
    if causal:
        visible &= ahead <= 0
    if window[0] >= 0:
        visible &= -ahead <= window[0]
    if window[1] >= 0:
        visible &= ahead <= window[1]
    if documents is not None:
        document = torch.bucketize(torch.arange(queries), torch.tensor(documents), right=True)
        visible &= document[:, None] == document[None, :]
    return visible


def shift_scores(q, k, level):
    """Moves all scores by about `level` at the default scale, in place. Only the LSE should change."""
    size = round((abs(level) * q.shape[3] ** 0.5) ** 0.5)  # an integer, which every dtype holds
    q[..., -1], k[..., -1] = size, size if level > 0 else -size


def plain_attention(q, k, v, visible, scale=None, softcap=0.0, sinks=None):
    """(out, lse) in the inputs' dtype. `visible` broadcasts to [batch, heads, queries, keys]."""
    q, k, v = _heads_first(q, k, v)
    scores = q @ k.mT * (scale or q.shape[3] ** -0.5)
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    sink = torch.full_like(q[0, :, 0:1, 0].sum(1), -torch.inf) if sinks is None else sinks.to(q.dtype)
    sink = sink[:, None, None].expand(*scores.shape[:3], 1)
    scores = torch.cat([scores.masked_fill(~visible, -torch.inf), sink], 3)
    empty = scores.isneginf().all(3, keepdim=True)
    weights = scores.masked_fill(empty, 0).softmax(3).masked_fill(empty, 0)
    return (weights[..., :-1] @ v).transpose(1, 2), scores.detach().logsumexp(3)


def sdpa(q, k, v, visible, scale=None, sinks=None):
    """PyTorch's fused attention, whose error is the yardstick."""
    if not q.shape[1] or not k.shape[1]:
        return plain_attention(q, k, v, visible, scale, sinks=sinks)[0]
    value_dim = v.shape[3]
    q, k, v = _heads_first(q, k, pad(v, (0, q.shape[3] - value_dim)))  # unequal dims would leave the fused kernels
    visible = visible.expand(*q.shape[:3], k.shape[2])
    empty = ~visible.any(3, keepdim=True)
    bias = torch.zeros_like(visible, dtype=q.dtype).masked_fill(~(visible | empty), -torch.inf)
    if sinks is not None:  # one more key, of zeros, whose bias is the sink
        k, v = pad(k, (0, 0, 0, 1)), pad(v, (0, 0, 0, 1))
        bias = torch.cat([bias, sinks.detach().to(q.dtype)[:, None, None].expand(*q.shape[:3], 1)], 3)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        out = scaled_dot_product_attention(q, k, v, bias, scale=scale)
    return out[..., :value_dim].masked_fill(empty, 0).transpose(1, 2)


def _heads_first(q, k, v):
    return [x.repeat_interleave(q.shape[2] // x.shape[2], 2).transpose(1, 2) for x in (q, k, v)]


def assert_as_accurate(name, got, exact, sdpa_error, dtype, terms, score_level=0):
    """The project's bound: against float64, at most twice single-device SDPA's error, plus a small floor.

    It is held in the root mean square, with a floor of a quarter of the dtype's epsilon, and in the largest error,
    which is noisier, with a floor of one epsilon. Floors are relative to the exact result, or to `terms` if larger:
    dq and dk are differences of terms the size of the output and of dv, which cancel wholly in a row with one key.

    Scores near `score_level`, and their LSE, are rounded to fp32, and that error is a relative one of their weights.
    """
    assert got.shape == exact.shape, f"{name}: shape {tuple(got.shape)}, expected {tuple(exact.shape)}"
    if not exact.numel():
        return
    errors = got.detach().cpu().double() - exact, sdpa_error
    assert sdpa_error.isfinite().all(), f"{name}: SDPA's result is not finite"
    rounding = epsilon(dtype) + abs(score_level) * torch.finfo(torch.float32).eps
    for norm, floor in ((_root_mean_square, rounding / 4), (_largest, rounding)):
        error, bound = (
            norm(errors[0]),
            2 * norm(errors[1]) + floor * max(norm(exact), norm(terms) if terms.numel() else 0),
        )
        assert error <= bound, f"{name}: {norm.__name__[1:]} error {error:.3g} is above {bound:.3g}"


def epsilon(dtype):
    """In fp32 and fp64 the order of summation matters as much as rounding, so theirs counts 8 times."""
    return torch.finfo(dtype).eps * (8 if dtype.itemsize > 2 else 1)


def _root_mean_square(x):
    return x.square().mean().sqrt().item()


def _largest(x):
    return x.abs().max().item()
