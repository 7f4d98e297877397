"""Runs one case through a backend's kernel and holds the results against float64."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sp_attn.backends.base import Backend, Capabilities, Feature, Kernel, KernelParams
from sp_attn.doctor import oracle
from sp_attn.doctor.cases import Case
from sp_attn.support.devices import arch_of
from sp_attn.support.dtypes import accumulation_dtype


class Finding(NamedTuple):
    subject: str
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit  # False for NaN

    def __str__(self) -> str:
        return f"{self.subject}: error {self.error:.3g}, limit {self.limit:.3g}"


def check(backend: Backend, capabilities: Capabilities, case: Case, device: torch.device) -> list[Finding]:
    """What `backend`'s kernel makes of `case`, with gradients if the probed `capabilities` have them."""
    problem = oracle.Problem(case)
    params = KernelParams(
        device=device,
        dtype=case.dtype,
        batch=case.batch,
        heads=case.heads,
        kv_heads=case.kv_heads,
        head_dim=case.head_dim,
        value_dim=case.value_dim,
        scale=problem.scale,
        softcap=case.softcap,
        deterministic=case.deterministic,
        skip_threshold=oracle.SKIP_THRESHOLD if case.skip else None,
    )
    trial = _Trial(backend.kernel(case.blocks, params), problem, device)
    findings = list(trial.forward())
    features = capabilities.features_at(arch_of(device), case.head_dim, case.heads != case.kv_heads)
    if Feature.BACKWARD in features and case.has_gradients:
        findings += trial.backward()
    return [*findings, trial.inputs_unchanged()]


class _Trial:
    def __init__(self, kernel: Kernel, problem: oracle.Problem, device: torch.device) -> None:
        self.kernel, self.problem, self.device = kernel, problem, device
        self.dtype = problem.case.dtype
        self.lse_dtype = accumulation_dtype(self.dtype)
        self.inputs: list[tuple[Tensor, Tensor]] = []  # each as given to the kernel, and as it should stay
        k, v = (self._fill_masked(x[:, : problem.keys]) for x in (problem.k, problem.v))
        k, v = self._spoil(k.clone(), v.clone())
        # Scores and the LSE are rounded to this precision, and an error in either is a relative error of a weight.
        self.score_rounding = abs(problem.case.score_level) * torch.finfo(self.lse_dtype).eps
        self.qkv = self._place(problem.q), self._place(k), self._place(v)
        self.key_mask = None if problem.key_mask is None else problem.key_mask.to(device)

    def forward(self) -> Iterator[Finding]:
        answer, exact_lse = oracle.forward(self.problem)
        out, lse = self.kernel.forward(*self.qkv, self.key_mask)
        if self.problem.case.poison:
            yield Finding("finite outputs of rows that see a NaN or inf", int(out[0, ..., 0].isfinite().sum()), 0)
            out, lse, exact_lse = out[1:], lse[1:], exact_lse[1:]
            answer = answer._replace(exact=answer.exact[1:])
        yield from self._compare("output", out, answer)
        lse = _fetch("LSE", lse, exact_lse.shape, self.lse_dtype)
        error = torch.where(lse == exact_lse, 0, lse - exact_lse).abs().max().item()  # -inf must match
        # An error in the LSE becomes a relative error of the same size in a merged output.
        limit = torch.finfo(self.dtype).eps / 2 + 64 * torch.finfo(self.lse_dtype).eps
        yield Finding("LSE", error, limit + 4 * self.score_rounding)

    def backward(self) -> Iterator[Finding]:
        out, lse, answers = oracle.backward(self.problem)
        dout, out = self._place(self.problem.dout), self._place(out.to(self.dtype))
        lse = lse.to(self.lse_dtype).to(self.device)
        if self.problem.case.strided:  # a run of rows from a longer LSE
            lse = torch.nn.functional.pad(lse, (3, 2), value=torch.nan)[..., 3:-2]
        arguments = (dout, *self.qkv, out, lse, self.key_mask)
        gradients = self.kernel.backward(*arguments)
        for name, gradient, answer in zip(("dq", "dk", "dv"), gradients, answers, strict=True):
            yield from self._compare(name, gradient, answer)
        if self.problem.case.deterministic:
            again = self.kernel.backward(*arguments)
            changed = sum(int((x != y).sum()) for x, y in zip(gradients, again, strict=True))
            yield Finding("gradient elements that differ between two runs", changed, 0)

    def inputs_unchanged(self) -> Finding:
        kept = (given.cpu().isclose(original, 0, 0, equal_nan=True) for given, original in self.inputs)
        return Finding("input elements overwritten", sum(int((~same).sum()) for same in kept), 0)

    def _compare(self, name: str, result: Tensor, answer: oracle.Answer) -> Iterator[Finding]:
        """The limit is twice SDPA's error, plus a floor for cases that SDPA happens to get exactly right."""
        result = _fetch(name, result, answer.exact.shape, self.dtype)
        size = answer.exact.norm().item()
        floor = torch.finfo(self.dtype).eps / 8 + 8 * torch.finfo(self.lse_dtype).eps + self.score_rounding
        yield Finding(name, (result - answer.exact).norm().item() / size, 2 * answer.error / size + floor)
        unseen = (answer.exact == 0).all(3)
        yield Finding(f"non-zero elements in empty rows of {name}", int((result[unseen] != 0).sum()), 0)

    def _spoil(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Write the case's numbers that are not finite, or whose scores are not. The oracle never sees them."""
        case = self.problem.case
        if self.problem.vanishing is not None:
            number = -torch.inf if case.vanishing_keys == "-inf" else torch.finfo(self.dtype).min
            k[..., 0].masked_fill_(self.problem.vanishing.unsqueeze(2), number)
        if case.poison:
            (k if case.poison.tensor == "k" else v)[0, -1, :, 0] = case.poison.value
        return k, v

    def _fill_masked(self, x: Tensor) -> Tensor:
        """NaN in the slots that every query head of a KV head has masked."""
        mask = self.problem.key_mask
        if mask is None:
            return x
        used = mask.expand(-1, self.problem.case.heads, -1).unflatten(1, (x.shape[2], -1)).any(2)
        return x.masked_fill(~used.transpose(1, 2).unsqueeze(3), torch.nan)

    def _place(self, x: Tensor) -> Tensor:
        """A copy on the device; if strided, a view into a token-major buffer that is NaN elsewhere."""
        batch, tokens, heads, dim = x.shape
        if self.problem.case.strided:
            buffer = x.new_full((tokens + 2, batch, heads + 3, dim), torch.nan, device=self.device)
            placed = buffer[1:-1, :, 1:-2].transpose(0, 1)
        else:
            placed = x.new_empty(x.shape, device=self.device)
        self.inputs.append((placed.copy_(x), x))
        return placed


def _fetch(name: str, result: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    if (result.shape, result.dtype) != (shape, dtype):
        raise ValueError(f"{name} is {result.dtype} {list(result.shape)}; it must be {dtype} {list(shape)}")
    return result.cpu().double()
