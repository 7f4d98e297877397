"""The ranks' agreement on a model's forward, which stands in for a check in each of its layers."""

import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from sp_attn.comm import agreement
from sp_attn.comm.group import GroupLike, GroupRef
from sp_attn.support.checks import flag, timeout_seconds

_PRIME = 2**31 - 1
_SCRAMBLERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)  # odd, and large enough to wrap around
# Elements that a checksum takes at once. It needs 16 bytes for every two of theirs.
_CPU_PIECE = 2**15
_ACCELERATOR_PIECE = 2**22


class _Turns(threading.local):
    def __init__(self) -> None:
        self.held: list[tuple[StepCheck, AbstractContextManager[None]]] = []


_TURNS = _Turns()


class StepCheck:
    """One per parallelised model, whose attention modules are then built with `check=False`."""

    def __init__(self, group: GroupLike, options: Mapping[str, Any]) -> None:
        """`options` are those given to `parallelize`; `check` and `timeout` among them are for this object."""
        self._group = GroupRef(group)
        self._check = flag("check", options.get("check", True))
        self._timeout = timeout_seconds(options.get("timeout"))
        self._options = {name: value for name, value in options.items() if name not in ("check", "timeout")}
        self._steps = 0
        self._agreed_grad_modes: set[bool] = set()

    @torch.compiler.disable
    def take_turn(self, *_hook_arguments: object) -> None:
        """Keep other threads off the group until `end_turn`, since their layers would pair up with ours unchecked."""
        turn = agreement.one_at_a_time(self._group.resolve())
        turn.__enter__()
        _TURNS.held.append((self, turn))

    @torch.compiler.disable
    def end_turn(self, *_hook_arguments: object) -> None:
        if _TURNS.held and _TURNS.held[-1][0] is self:  # as a hook, it also runs if an earlier hook has raised
            _TURNS.held.pop()[1].__exit__(*sys.exc_info())

    @contextmanager
    def forward(self) -> Iterator[dict[str, Any]]:
        """A `step` that is checked even with `check=False`, until one has passed with gradients on or off, as now.

        Inputs that were sharded already would otherwise give a believable result.
        """
        grad_mode = torch.is_grad_enabled()
        with self.step(always=grad_mode not in self._agreed_grad_modes) as fields:
            yield fields
        self._agreed_grad_modes.add(grad_mode)

    @contextmanager
    def step(self, always: bool = False) -> Iterator[dict[str, Any]]:
        """Validate inputs inside, and put by name into the dict what all ranks must have alike.

        The ranks meet on leaving. An error raised inside reaches them all. A tensor counts by its values.
        """
        group = self._group.resolve()
        fields: dict[str, Any] = {}
        if not (self._check or always) or group.size == 1:
            yield fields
            return
        self._steps += 1
        try:
            yield fields
            agreed = {"step (forwards of this model so far)": self._steps, **self._options, **fields}
            printed = _printed(agreed)
        except Exception as error:
            agreement.report_failure(group, error, self._timeout)
            raise
        agreement.agree(group, agreement.Claim(printed), None, self._timeout)

    def on_any_rank(self, subject: str, is_true: bool) -> bool:
        """Collective, whatever `check` is."""
        group = self._group.resolve()
        if group.size == 1:
            return is_true
        answers = agreement.agree(group, agreement.Claim({"meeting about": subject}), (int(is_true),), self._timeout)
        return any(answer for (answer,) in answers)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """It sets the size of a layer's messages, so it belongs among the agreed fields."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def _printed(fields: Mapping[str, Any]) -> dict[str, str]:
    # All sums are queued before the first is read, so the device idles for one wait and not for each.
    sums = {name: _wrapped_sum(value) for name, value in fields.items() if isinstance(value, Tensor)}
    return {
        name: f"{value.dtype} {list(value.shape)} with checksum {int(sums[name]) % _PRIME:08x}"
        if name in sums
        else agreement.printed(value)
        for name, value in fields.items()
    }


def checksum(x: Tensor) -> int:
    """Of the bits and their order. It waits for the device."""
    return int(_wrapped_sum(x)) % _PRIME


def _wrapped_sum(x: Tensor) -> Tensor:
    """Integer sums wrap exactly, so equal tensors agree on any device."""
    total, start = None, 1
    for piece in _pieces(x.detach(), _CPU_PIECE if x.device.type == "cpu" else _ACCELERATOR_PIECE):
        flat = piece.clone(memory_format=torch.contiguous_format).view(-1)  # one element may have any stride
        words = flat.view(torch.int16 if flat.element_size() > 1 else torch.uint8)
        weights = torch.arange(start, start + len(words), device=x.device)
        for multiplier in _SCRAMBLERS:  # with weights linear in the place, padding masks would often collide
            weights.mul_(multiplier).bitwise_xor_(weights >> 29)
        part = weights.mul_(words).sum()
        total = part if total is None else total + part
        start += len(words)
    assert total is not None
    return total


def _pieces(x: Tensor, limit: int) -> Iterator[Tensor]:
    """Views of at most `limit` elements, which hold those of `x` in order."""
    if x.numel() <= limit:
        yield x
    elif (row_size := x.numel() // len(x)) <= limit:
        yield from x.split(limit // row_size)
    else:
        for row in x:
            yield from _pieces(row, limit)
