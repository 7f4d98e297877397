"""Masks of every kind, each with the bool [queries, keys] that its definition gives."""

import torch

from sp_attn import Mask

KINDS = ("slices", "block_causal", "dense", "function")


def of_slices(slices, q_len, kv_len):
    visible = torch.zeros(q_len, kv_len, dtype=torch.bool)
    for (top, bottom), (left, right), kind in slices:
        piece = torch.ones(bottom - top, right - left, dtype=torch.bool)
        visible[top:bottom, left:right] |= piece.tril((right - left) - (bottom - top)) if kind == "causal" else piece
    return Mask.from_slices(slices, q_len, kv_len), visible


def of_causal_blocks(length, block, window=None, sink=0):
    query, key = torch.arange(length)[:, None], torch.arange(length)
    back = query // block - key // block
    visible = (back >= 0) & ((back <= (length if window is None else window)) | (key < sink))
    return Mask.block_causal(length, block, window, sink), visible


def of_function(rule, q_len, kv_len):
    visible = rule(torch.arange(q_len)[:, None], torch.arange(kv_len)).expand(q_len, kv_len)
    return Mask.from_function(lambda b, h, q, k: rule(q, k), q_len, kv_len), visible


def random_mask(rng, kind, q_len, kv_len):
    """Most have rows that see nothing. Causal blocks need equal lengths."""

    def span(length):
        return tuple(sorted(rng.randint(0, length) for _ in range(2)))

    if kind == "block_causal":
        return of_causal_blocks(q_len, rng.randint(1, q_len // 2 + 1), rng.choice([None, 0, 1, 3]), rng.randint(0, 9))
    if kind == "function":
        step, width = rng.randint(2, 5), rng.randint(0, kv_len)
        return of_function(lambda q, k: ((q - k) % step == 0) & (q % 7 > 0) | (k > q + width), q_len, kv_len)
    slices = [(span(q_len), span(kv_len), rng.choice(["full", "causal"])) for _ in range(rng.randint(0, 7))]
    mask, visible = of_slices(slices, q_len, kv_len)
    if kind == "dense":
        region = visible[slice(*span(q_len)), slice(*span(kv_len))]
        region ^= torch.rand(region.shape, generator=torch.Generator().manual_seed(rng.randrange(2**31))) < 0.4
        mask = Mask.from_dense(visible)
    return mask, visible


def use(name, n):
    """The masks of real models, on 12 x n tokens."""
    length, half = 12 * n, 6 * n
    whole = (0, length)
    if name == "block-causal video":
        return of_causal_blocks(length, n, window=2, sink=n)
    if name == "block diffusion":  # noised blocks see themselves and earlier clean ones, which follow them

        def rule(q, k):
            q_block, k_block = q % half // n, k % half // n
            sees_clean = (k >= half) & ((k_block < q_block) | (q >= half) & (k_block == q_block))
            return sees_clean | (q < half) & (k < half) & (q_block == k_block)

        return of_function(rule, length, length)
    answers = [(start, start + 2 * n) for start in range(4 * n, length, 2 * n)]
    slices = {
        "prefix-LM": [(whole, whole, "causal"), ((0, 4 * n), (0, 4 * n), "full")],
        "image spans": [(whole, whole, "causal"), *((span, span, "full") for span in answers[::2])],
        "shared prompt": [((4 * n, length), (0, 4 * n), "full"), *((x, x, "causal") for x in [(0, 4 * n), *answers])],
    }
    return of_slices(slices[name], length, length)


USES = ("prefix-LM", "image spans", "block-causal video", "block diffusion", "shared prompt")
