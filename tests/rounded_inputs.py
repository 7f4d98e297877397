"""Inputs that trouble 8 bits, and the measure of error, for the tests of `Quantization`."""

import torch

from sp_attn import Quantization

MODES = {
    "int8 exchange": Quantization(exchange="int8"),
    "fp8 exchange": Quantization(exchange="fp8"),
    "int8 kernel": Quantization(kernel="int8"),
    "fp8 kernel": Quantization(kernel="fp8"),
    "int8 both": Quantization("int8", "int8"),
    "fp8 both": Quantization("fp8", "fp8"),
}
MOST_ERROR, MOST_INT8_EXCHANGE_ERROR = 0.08, 0.02


def limit_for(quantization):
    return MOST_INT8_EXCHANGE_ERROR if quantization == MODES["int8 exchange"] else MOST_ERROR


def mean_error(got, exact):
    assert got.shape == exact.shape
    return ((got.cpu().double() - exact).abs().mean() / exact.abs().mean()).item()


def draw(rows, keys, heads=(4, 2), dims=(64, 64), batch=1, outliers=0.0, offset=0.0):
    """fp32 q, k and v. Each head and batch row has its own outlier channels in k, and its own offset in v."""
    generator = torch.Generator().manual_seed(0)
    q = torch.randn(batch, rows, heads[0], dims[0], generator=generator)
    k, v = (torch.randn(batch, keys, heads[1], dim, generator=generator) for dim in dims)
    channels = torch.rand(batch, 1, heads[1], dims[0], generator=generator).topk(2).indices
    k += torch.zeros_like(k[:, :1]).scatter_(3, channels, outliers)
    v += offset * torch.randn(batch, 1, heads[1], dims[1], generator=generator)
    return q, k, v
