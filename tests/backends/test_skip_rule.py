"""The reference backend's skip rule against a loop that follows the rule's wording."""

import math

import pytest
import torch

from sp_attn.backends.base import KernelParams
from sp_attn.backends.reference import ReferenceKernel
from sp_attn.plan.geometry.blocks import CAUSAL, FULL, Block

DIM = 8
SCALE = 0.7


def one_head(q, k, v, threshold, causal):
    """Online softmax over 64 x 128 tiles. Also returns how many tiles were kept and how many dropped."""
    outs, lses, counts = [], [], {"kept": 0, "dropped": 0}
    for row in range(0, len(q), 64):
        queries = q[row : row + 64]
        last_visible = torch.arange(row, row + len(queries)) + len(k) - len(q)
        running = torch.full((len(queries),), -math.inf, dtype=q.dtype)
        total, out = torch.zeros_like(running), torch.zeros_like(queries)
        for key in range(0, last_visible[-1] + 1 if causal else len(k), 128):
            scores = queries @ k[key : key + 128].T * SCALE
            if causal:
                scores[torch.arange(key, key + scores.shape[1]) > last_visible[:, None]] = -math.inf
            largest = scores.amax(1)
            if key > 0 and all(math.exp(gap) < threshold for gap in (largest - running).tolist()):
                counts["dropped"] += 1
                continue
            counts["kept"] += key > 0
            new = torch.maximum(running, largest)
            weights, decay = (scores - new[:, None]).exp(), (running - new).exp()
            total, out = total * decay + weights.sum(1), out * decay[:, None] + weights @ v[key : key + 128]
            running = new
        outs.append(out / total[:, None])
        lses.append(running + total.log())
    return torch.cat(outs), torch.cat(lses), counts


@pytest.mark.parametrize("threshold", [0.05, 3.0])
@pytest.mark.parametrize(
    ("rows", "keys", "band"), [(320, 1024, FULL), (333, 901, FULL), (700, 700, CAUSAL), (300, 1000, CAUSAL)]
)
def test_matches_the_loop(rows, keys, band, threshold):
    generator = torch.Generator().manual_seed(1)
    shapes = [(rows, 4), (keys, 2), (keys, 2)]
    q, k, v = (torch.randn(2, *shape, DIM, dtype=torch.float64, generator=generator) for shape in shapes)
    # Every key tile gets a level of its own, so that some fall on each side of the threshold.
    levels = 3 * torch.randn(2, 8, 2, generator=generator).repeat_interleave(128, 1)[:, :keys]
    q *= 0.4
    q[..., 0], k[..., 0] = 1, levels
    params = KernelParams(q.device, q.dtype, 2, 4, 2, DIM, DIM, SCALE, skip_threshold=threshold)
    out, lse = ReferenceKernel((Block(0, rows, 0, keys, *band),), params).forward(q, k, v, None)

    kept = dropped = 0
    for b in range(2):
        for h in range(4):
            expected = one_head(q[b, :, h], k[b, :, h // 2], v[b, :, h // 2], threshold, band == CAUSAL)
            torch.testing.assert_close((out[b, :, h], lse[b, h]), expected[:2], rtol=1e-10, atol=1e-10)
            kept, dropped = kept + expected[2]["kept"], dropped + expected[2]["dropped"]
    assert kept > 10 and dropped > 10


def test_a_tie_with_the_threshold_is_kept():
    q, k = torch.zeros(1, 64, 1, DIM), torch.zeros(1, 256, 1, DIM)  # every tile's ratio is exactly 1
    for threshold, keys_kept in ((1.0, 256), (1.01, 128)):
        params = KernelParams(q.device, q.dtype, 1, 1, 1, DIM, DIM, SCALE, skip_threshold=threshold)
        _, lse = ReferenceKernel((Block(0, 64, 0, 256),), params).forward(q, k, k, None)
        torch.testing.assert_close(lse, torch.full_like(lse, math.log(keys_kept)))
