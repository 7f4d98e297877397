"""Runs whole calls in 8 bits on one device, rounding included, and holds their results against float64."""

from collections.abc import Iterator

import torch

from sp_attn.attention import SPAttention
from sp_attn.backends.base import Capabilities, Feature
from sp_attn.doctor import oracle
from sp_attn.doctor.cases import Case
from sp_attn.doctor.conformance import Finding
from sp_attn.features.quantization import Quantization
from sp_attn.plan.geometry.blocks import CAUSAL, Block
from sp_attn.support.devices import arch_of

MOST_ERROR = 0.08  # the mean difference over the output's mean size
MOST_LSE_ERROR = 0.08  # the mean difference, which is a relative error of a merged output
_OUTLIER = 30.0  # in two channels of every key. Without K's mean taken off, FP8 would be far beyond the limit

_PLAIN = Case("causal", (Block(0, 150, 0, 300, *CAUSAL),), batch=2, kv_heads=2)
_MASKED = _PLAIN._replace(name="causal, key mask", key_mask="per batch row")
_CASES = {
    Feature.FP8_BY_HEAD: ("fp8", _PLAIN),
    Feature.FP8_BY_ROW: ("fp8", _MASKED),
    Feature.INT8: ("int8", _MASKED),
}


def cases_for(capabilities: Capabilities, device: torch.device) -> list[tuple[str, Case]]:
    """One for each 8-bit kernel that `capabilities` claim, with its format."""
    features = capabilities.features_at(arch_of(device), _PLAIN.head_dim, grouped_heads=True)
    dtype = torch.bfloat16 if torch.bfloat16 in capabilities.dtypes else capabilities.dtypes[0]
    cases = [_CASES[feature] for feature in _CASES if feature in features]
    if Feature.BANDED_KEY_MASK not in features:
        cases = [(format, _PLAIN) for format in dict(cases)]
    return [(format, case._replace(name=f"{format}, {case.name}", dtype=dtype)) for format, case in cases]


def check(backend_name: str, format: str, case: Case, device: torch.device) -> Iterator[Finding]:
    problem = oracle.Problem(case)
    problem.k[..., :2] += _OUTLIER
    answer, exact_lse = oracle.forward(problem)
    k, v = problem.k[:, : problem.keys], problem.v[:, : problem.keys]
    key_mask = None
    if problem.key_mask is not None:
        k, v = (x.masked_fill(~problem.key_mask.mT.unsqueeze(3), torch.nan) for x in (k, v))
        key_mask = problem.key_mask.to(device)
    attention = SPAttention(
        backend=backend_name, causal=True, softmax_scale=problem.scale, quantization=Quantization(format)
    )
    out, lse = (
        x.cpu().double()
        for x in attention(*(x.to(device) for x in (problem.q, k, v)), key_mask=key_mask, return_lse=True)
    )
    yield Finding("output", ((out - answer.exact).abs().mean() / answer.exact.abs().mean()).item(), MOST_ERROR)
    yield Finding("LSE", torch.where(lse == exact_lse, 0, lse - exact_lse).abs().mean().item(), MOST_LSE_ERROR)
