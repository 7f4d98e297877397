"""Classifier-free guidance on two halves of the ranks.

A call on a doubled batch is divided between the halves. Any other call goes to the first half, and if a second call
follows before its result is needed, the second half runs that one meanwhile.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sp_attn import UnsupportedError
from sp_attn.comm import subgroups, tokens
from sp_attn.comm.group import GroupLike, GroupRef
from sp_attn.integrations.diffusers import authorship, caches, internals, support
from sp_attn.integrations.diffusers.agreed import agreed_fields
from sp_attn.integrations.diffusers.guidance import batches
from sp_attn.integrations.diffusers.guidance.pending import Pending, resolved
from sp_attn.integrations.diffusers.signature import Signature
from sp_attn.integrations.diffusers.wrapping import Around, uncompiled
from sp_attn.integrations.nested import device_of, map_tensors, tensors_in
from sp_attn.integrations.step_check import StepCheck

FIRST, SECOND = 0, 1  # the halves


def half_of(group: GroupLike) -> GroupLike:
    """This rank's half. Collective, since the first call makes its communicator."""
    everyone = GroupRef(group).resolve()
    if everyone.size % 2:
        raise ValueError(f"guidance_degree=2 needs an even number of ranks; the group has {everyone.size}")
    return subgroups.node_of(everyone, everyone.size // 2).handle


class _FirstCall(NamedTuple):
    """A call that the first half has run, and whose result has not been shared yet."""

    fields: dict[str, Any]
    device: torch.device
    output: Any  # None in the second half
    shared: list[Any]  # gets the result


class Guidance:
    def __init__(self, model: nn.Module, group: GroupLike, options: Mapping[str, Any]) -> None:
        self._model, self._group = model, GroupRef(group)
        self._signature = Signature(model)
        self._family = support.family_of(model)
        self._check = StepCheck(group, options)
        self._checks_inputs = options.get("check", True)
        self._first_call: _FirstCall | None = None
        self._half_by_branch: dict[str | None, int] = {}
        self._is_paused = False

    def attach(self) -> list[Around]:
        return [Around(self._model, name, self._call) for name in internals.call_methods(self._model)]

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Inside, each half runs every call on its own."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    @property
    def _own_half(self) -> int:
        group = self._group.resolve()
        return group.rank // (group.size // 2)

    @torch.compiler.disable(recursive=False)
    def _call(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_paused:
            return call(*args, **kwargs)
        args, kwargs = map_tensors(resolved, (args, kwargs))
        arguments = self._signature.named(args, kwargs)
        is_doubled = batches.is_doubled(arguments) and self._keeps_samples_apart()
        if is_doubled:
            self._share_first_call_alone()
        turn = FIRST if self._first_call is None else SECOND
        output = None
        with self._running():
            fields = self._admit(arguments, None if is_doubled else turn)
            if is_doubled:
                own = batches.half(arguments, self._own_half, self._family)
                args, kwargs = self._signature.as_given(own, args, kwargs)
            if is_doubled or turn == self._own_half:
                output = call(*args, **kwargs)
        device = device_of(arguments)
        if is_doubled:
            return batches.joined(*self._swap(output, fields, device))
        if self._first_call is None:
            return self._defer(_FirstCall(fields, device, output, []))
        return self._share_both(self._first_call, output, fields)

    @uncompiled
    def _keeps_samples_apart(self) -> bool:
        for module in self._model.modules():
            processor = vars(module).get("processor")
            if processor is not None and authorship.may_mix_the_batch(processor):
                warnings.warn(
                    f"guidance_degree=2 does not divide the batch, since {type(processor).__name__} may need all of "
                    "it. Drop guidance_degree, or use the default attention processor.",
                    stacklevel=1,
                )
                return False
        return True

    @contextmanager
    def _running(self) -> Iterator[None]:
        """If one half raises, the other learns of it where they would have swapped results."""
        try:
            with self.paused():
                yield
        except Exception:
            self._first_call = None
            with self._check.step(always=True):
                raise

    @uncompiled
    def _admit(self, arguments: dict[str, Any], turn: int | None) -> dict[str, Any]:
        """What the halves must agree on. They compare it only when they swap, or one would wait for the other."""
        if torch.is_grad_enabled():
            raise UnsupportedError("guidance_degree=2 takes no gradients; call the model under torch.no_grad()")
        for name, value in arguments.items():
            if name.startswith("kv_cache") and value is not None:
                raise UnsupportedError(f"with guidance_degree=2 only half of the ranks would fill {name}; drop one")
        modules = dict(self._model.named_modules())
        for cache in caches.caches_of(self._model, self._family, modules):
            self._refuse_if_it_needs_both_branches(cache, caches.branch_of(modules), turn)
        return agreed_fields(self._model, arguments, device_of(arguments)) if self._checks_inputs else {}

    def _refuse_if_it_needs_both_branches(self, cache: caches.Cache, branch: str | None, turn: int | None) -> None:
        if turn is None:
            suits = not cache.reads_tokens
        else:
            suits = cache.keeps_branches_apart and self._half_by_branch.setdefault(branch, turn) == turn
        if not suits:
            raise UnsupportedError(
                f"in this pipeline {cache.name} must see both branches of guidance, but with guidance_degree=2 each "
                "rank runs one. Drop guidance_degree, or use another cache, such as MagCache."
            )

    @uncompiled
    def _defer(self, call: _FirstCall) -> Pending:
        self._first_call = call

        def result() -> Any:
            if self._first_call is call:
                self._share_first_call_alone()
            if not call.shared:
                raise RuntimeError("this output was lost when a call of the model raised; call the model again")
            return call.shared[0]

        return Pending(result)

    @uncompiled
    def _share_both(self, first: _FirstCall, output: Any, fields: dict[str, Any]) -> Any:
        self._first_call = None
        fields = {**first.fields, **{f"{name} of the second call": value for name, value in fields.items()}}
        results = self._swap(first.output if self._own_half == FIRST else output, fields, first.device)
        first.shared.append(results[FIRST])
        return results[SECOND]

    @uncompiled
    def _share_first_call_alone(self) -> None:
        call, self._first_call = self._first_call, None
        if call is not None:
            call.shared.append(self._swap(call.output, call.fields, call.device)[FIRST])
            warnings.warn(
                "half of the ranks were idle in a call of the transformer, since no second call followed before its "
                "result was used. If the pipeline runs without guidance, drop guidance_degree.",
                stacklevel=1,
            )

    @uncompiled
    def _swap(self, own: Any, fields: dict[str, Any], device: torch.device) -> list[Any]:
        """Both halves' outputs. Each rank trades with the one at its place in the other half."""
        with self._check.step(always=True) as agreed:
            agreed.update(fields)
        group = self._group.resolve()
        partner = (group.rank + group.size // 2) % group.size
        outlines: list[Any] = [None] * group.size
        dist.all_gather_object(outlines, map_tensors(lambda x: x.to("meta"), own), group.handle)

        def to_partner(size: int) -> list[int]:
            return [size * (rank == partner) for rank in range(group.size)]

        parts = [x.reshape(-1).contiguous().view(torch.uint8) for x in tensors_in(own)]
        sent = torch.cat([torch.empty(0, dtype=torch.uint8, device=device), *parts])
        sizes = [x.nbytes for x in tensors_in(outlines[partner])]
        received = iter(tokens.exchange_rows(sent, to_partner(len(sent)), to_partner(sum(sizes)), group).split(sizes))

        def filled(blank: Tensor) -> Tensor:
            return next(received).clone().view(blank.dtype).view(blank.shape)  # the copy is aligned for its dtype

        other = map_tensors(filled, outlines[partner])
        return [own, other] if self._own_half == FIRST else [other, own]
