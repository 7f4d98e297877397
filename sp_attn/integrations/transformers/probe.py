"""Proving that a decoder takes each token alone, outside the layers that we handle.

With attention replaced by something that mixes nothing, a model must give the same for some of a short batch's tokens
as it gave for them inside the whole batch. That takes two forwards on this rank alone, and no attention kernel.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from sp_attn.errors import UnsupportedError
from sp_attn.integrations import comparison
from sp_attn.integrations.step_check import autocast_dtype
from sp_attn.integrations.token_mixing import adapted_rows
from sp_attn.integrations.transformers import latent, positions, temperature
from sp_attn.integrations.transformers.current import Trial, is_handled, running
from sp_attn.integrations.transformers.layer_mask import READS_ITS_MASK, LayerMask
from sp_attn.integrations.transformers.patterns import Pattern
from sp_attn.integrations.transformers.tracer import Tracer

_ROWS = 4
_LENGTH = 13
_PADDING = 2  # on the left
_HELD = (1, 4, 6, 7, 9, 11)  # with some padding, without the first and last real token, and most with new neighbours
_TRACED = 5  # a real token that is not among those


class Findings(NamedTuple):
    """What the probe learned about a decoder."""

    failure: str | None = None  # why it cannot run with our attention at all
    mixing: str | None = None  # why it would be wrong on a part of the tokens
    is_causal: bool = True
    cache_layers: tuple[int, ...] = ()  # for each call of attention in a forward, which layer of the cache it uses
    planned_layers: frozenset[int] = frozenset()  # of those, the ones whose decode steps the host must plan
    unreplayable: str | None = None  # the first layer that a CUDA graph cannot replay, and why
    children: tuple[str, ...] = ()  # of the decoder, those that run on text
    numbering: positions.Numbering | None = None
    position_limit: int | None = None
    forgets_at: int | None = None  # cached tokens, from which the stock cache drops some that a mask still shows
    is_recurrent: bool = False  # it has recurrent layers or convolutions

    @property
    def fewest_tokens(self) -> int:
        """Of a shard. A recurrent layer takes a lone token for a decoded one, and does not ask if it is padding."""
        return 2 if self.is_recurrent else 1


class Sample:
    """The short batch. It is the same on every rank."""

    def __init__(self, decoder: Any, device: torch.device) -> None:
        config = decoder.config.get_text_config()
        self.rows = adapted_rows(decoder) or _ROWS
        self.held = torch.tensor(_HELD, device=device)
        # Special tokens, such as an image's, lie at the ends of a vocabulary.
        first, stop = config.vocab_size // 4, config.vocab_size // 2 + 1
        generator = torch.Generator().manual_seed(0)
        self.ids = torch.randint(first, stop, (self.rows, _LENGTH), generator=generator, device="cpu").to(device)
        self.mask = (torch.arange(_LENGTH, device=device) >= _PADDING).repeat(self.rows, 1)
        dtypes = (decoder.dtype, autocast_dtype(device) or decoder.dtype)
        self.tolerance = max(map(comparison.tolerance_for, dtypes))
        self._is_coarse = any(dtype.itemsize < 4 for dtype in dtypes) or self.tolerance > 1e-4

    def cut(self, whole: Tensor, part: Tensor) -> Tensor | None:
        return cut_tokens(whole, part, self.rows, _LENGTH, self.held)

    def measure(self, expected: Tensor, got: Tensor) -> float:
        """With few digits, rounding may send a token to another expert. Mixing shows in most rows, and that in few."""
        if not self._is_coarse or not got.ndim or len(got) % self.rows:
            return comparison.relative_difference(expected, got)
        rows = zip(expected.tensor_split(self.rows), got.tensor_split(self.rows), strict=True)
        return sorted(comparison.relative_difference(*row) for row in rows)[(self.rows - 1) // 2]


def cut_tokens(whole: Tensor, part: Tensor, rows: int, length: int, held: Tensor) -> Tensor | None:
    """The tokens `held` of `whole`, in the shape of `part`. None if the shapes do not say where the tokens are."""
    if whole.ndim != part.ndim:
        return None
    for dim, sizes in enumerate(zip(whole.shape, part.shape, strict=True)):
        if sizes[0] == sizes[1]:
            continue
        if sizes == (length, len(held)):
            whole = whole.index_select(dim, held.to(whole.device))
        elif sizes == (rows * length, rows * len(held)):
            by_row = whole.unflatten(dim, (rows, length))
            whole = by_row.index_select(dim + 1, held.to(whole.device)).flatten(dim, dim + 1)
        else:
            return None
    return whole


class _AttentionCall(NamedTuple):
    module: nn.Module
    pattern: Pattern
    k: Tensor
    v: Tensor

    @property
    def why_planned(self) -> str | None:
        """Why a decode step needs the host, as a clause."""
        if latent.is_deferred(self.module):
            return "which expands a latent cache whose length changes with each token"
        if self.pattern.chunk is not None:
            return "whose chunks need another mask for each token"
        return "which counts tokens on the host" if temperature.counts_tokens(self.module) else None

    def has_keys_of(self, other: "_AttentionCall") -> bool:
        """Layers with a window keep their own, since old tokens are freed as soon as a call ends."""
        sees_all = all(call.pattern == Pattern(causal=True) and not call.why_planned for call in (self, other))
        return sees_all and self.k is other.k and self.v is other.v


class Probe(Trial):
    """One forward on the sample, or on its tokens `indices`."""

    is_probe = True

    def __init__(self, indices: Tensor | None = None, last_position: int = 0, traced: int | None = None) -> None:
        self.indices = indices
        self.last_position = last_position
        self.tracer = Tracer(traced)
        self.attention_calls: list[_AttentionCall] = []
        self.expanded: tuple[Tensor, ...] = ()  # the keys and values that the latest latent layer made

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, others: dict[str, Any]) -> Tensor:
        """Depends on all of a token's q, k and v, which are [batch, heads, tokens, dim], and on no other token's."""
        stated = getattr(module, "is_causal", None) if others.get("is_causal") is None else others["is_causal"]
        if stated is not None and bool(stated) != pattern.causal:
            raise UnsupportedError("this layer and its mask disagree on whether it is causal or bidirectional")
        if unknown := [name for name, x in others.items() if isinstance(x, Tensor) and name != "position_ids"]:
            raise UnsupportedError(f"this layer passes {', '.join(unknown)} to attention, which ours cannot apply")
        if not q.shape[2] == k.shape[2] == (_LENGTH if self.indices is None else len(self.indices)):
            raise UnsupportedError("this layer attends to other tokens than those of the sequence")
        if self.indices is None:
            latent.note_attention(module, self.expanded, k, v)
        elif latent.is_deferred(module):
            k, v = (x.transpose(1, 2) for x in latent.expand(module, k.transpose(1, 2), v.transpose(1, 2)))
        self.attention_calls.append(_AttentionCall(module, pattern, k, v))
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        both = torch.cat([q, k], dim=3).float()
        weights = torch.arange(both.shape[3] * v.shape[3], device=v.device).square().cos().view(-1, v.shape[3])
        gains = (both @ weights * both.shape[3] ** -0.5).asinh()
        return (v * (1 + gains / 2)).to(v.dtype).transpose(1, 2).contiguous()


def probe_decoder(decoder: Any, stock: Any, device: torch.device, prefix: str) -> Findings:
    """`stock` is its forward, and `prefix` its name in the model. Nothing is raised here: the step tells all ranks."""
    findings = Findings()
    # Code that draws random numbers cannot be judged, and most draws only in training. So that is probed as well.
    for training in dict.fromkeys((False, decoder.training)):
        with comparison.untouched(decoder), _zero_weights_moved(decoder):
            for module in decoder.modules():
                module.training &= training
            findings = _probe_once(decoder, stock, Sample(decoder, device), prefix)
        if findings.failure or findings.mixing:
            break
    return findings


def _probe_once(decoder: Any, stock: Any, sample: Sample, prefix: str) -> Findings:
    def named(name: str) -> str:
        return (prefix if name else "") + comparison.described(decoder, name)

    numbering = positions.own_numbering(decoder)
    numbers = torch.arange(_LENGTH)[None] if numbering is None else numbering(sample.ids, sample.mask.cpu(), 0)
    # The whole run gets no positions, so that a model that numbers its tokens in a way unknown to us shows.
    whole = {"input_ids": sample.ids, "attention_mask": sample.mask}
    part = {name: x.to(sample.ids.device)[:, sample.held] for name, x in {**whole, "position_ids": numbers}.items()}
    settings = {"use_cache": False, "return_dict": True}

    try:
        with running(probe := Probe(traced=_TRACED)):
            trace = comparison.record(decoder, lambda: stock(**whole, **settings))
    except comparison.ModuleError as error:
        return Findings(failure=f"{named(error.name)} does not run with sharded attention: {_cause_of(error)}.")
    calls = probe.attention_calls
    cache_layers = _cache_layers(calls, decoder)
    unreplayable = next(_unreplayable(decoder, calls), None)
    findings = Findings(
        is_causal=all(call.pattern.causal for call in calls),
        cache_layers=cache_layers,
        planned_layers=frozenset(layer for layer, call in zip(cache_layers, calls, strict=True) if call.why_planned),
        unreplayable=None if unreplayable is None else f"{named(unreplayable[0])}, {unreplayable[1]}",
        forgets_at=_window_of_the_cache_alone(decoder, cache_layers, [call.pattern for call in calls]),
        children=tuple(dict.fromkeys(site.name.partition(".")[0] for site in trace if site.name)),
        numbering=numbering,
        is_recurrent=any(map(is_handled, decoder.modules())),
        position_limit=positions.table_length(decoder),
    )
    if spreader := next((name for name, x in decoder.named_modules() if x in probe.tracer.spreaders), None):
        return findings._replace(mixing=f"{named(spreader)} mixes tokens in a recurrence that we do not split")
    try:
        with running(Probe(sample.held, int(numbers.max()))):
            differences = comparison.compare(
                decoder, lambda: stock(**part, **settings), trace, sample.cut, sample.tolerance, sample.measure
            )
    except comparison.ModuleError as error:
        return findings._replace(mixing=f"{named(error.name)} fails on a part of the tokens ({error})")
    if site := comparison.first_above(differences, sample.tolerance):
        change = f"on a part of a short sequence, its output changed by {differences[site]:.2g} of its size"
        return findings._replace(mixing=f"{named(site.name)} mixes tokens or counts them ({change})")
    return findings


def _cause_of(error: comparison.ModuleError) -> str:
    if isinstance(error.cause, UnsupportedError):
        return str(error.cause)
    # Python and PyTorch name the class of an object that they cannot use as a tensor.
    return READS_ITS_MASK if LayerMask.__name__ in str(error) else str(error)


def _unreplayable(decoder: nn.Module, calls: list[_AttentionCall]) -> Iterator[tuple[str, str]]:
    """Modules' names, each with a reason."""
    reasons = {call.module: call.why_planned for call in calls}
    for name, module in decoder.named_modules():
        if reason := "whose recurrent state moves with each token" if is_handled(module) else reasons.get(module):
            yield name, reason


def _cache_layers(calls: list[_AttentionCall], decoder: Any) -> tuple[int, ...]:
    """A module's first call uses the layer that it names. Further calls get layers after the model's own.

    A call with the very keys and values of an earlier one shares its layer.
    """
    count = decoder.config.get_text_config().num_hidden_layers
    layers: list[int] = []
    for number, call in enumerate(calls):
        shared = next((layer for layer, other in zip(layers, calls, strict=False) if call.has_keys_of(other)), None)
        if shared is not None:
            layers.append(shared)
            continue
        named = getattr(call.module, "layer_idx", None)
        layer = number if named is None or named < 0 else named  # Zamba's shared blocks have -1
        layers.append(max(count - 1, *layers) + 1 if layer in layers else layer)
    return tuple(layers)


def _window_of_the_cache_alone(decoder: Any, cache_layers: tuple[int, ...], patterns: list[Pattern]) -> int | None:
    """A config's `sliding_window` makes the stock cache roll, even if the model leaves it out of its mask."""
    windows = dict(enumerate(getattr(x, "sliding_window", None) for x in DynamicCache(config=decoder.config).layers))
    unwindowed = (layer for layer, x in zip(cache_layers, patterns, strict=True) if x == Pattern(causal=True))
    return min(filter(None, map(windows.get, unwindowed)), default=None)


def _has_sharded_weights(model: nn.Module) -> bool:
    return any(hasattr(module, "_is_fsdp_managed_module") for module in model.modules()) or any(
        hasattr(weight, "to_local") or not weight.numel() for weight in model.parameters()
    )


@contextmanager
def _zero_weights_moved(decoder: nn.Module) -> Iterator[None]:
    """A new adapter's gate is often zero, which would hide what it does until training has begun."""
    zeros = []
    if not _has_sharded_weights(decoder):  # FSDP may keep the copies that it gathers
        zeros = [weight for weight in decoder.parameters() if weight.requires_grad and not weight.is_meta]
        zeros = [weight for weight in zeros if not weight.any()]
    originals = [weight.data for weight in zeros]
    generator = torch.Generator().manual_seed(0)
    try:
        for weight in zeros:
            noise = torch.rand(weight.shape, generator=generator, device="cpu") + 0.5
            weight.data = (noise / (weight.shape[-1] if weight.ndim > 1 else 4)).to(weight.data)
        yield
    finally:
        for weight, original in zip(zeros, originals, strict=True):
            weight.data = original
