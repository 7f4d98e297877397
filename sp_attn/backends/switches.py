"""PyTorch's process-wide switches that bear on the choice of kernels. A program may flip them between any two calls."""

from typing import NamedTuple

import torch
from torch.backends.cuda import cudnn_sdp_enabled, flash_sdp_enabled


def read_switches() -> tuple[bool, bool, bool, bool]:
    """The switches as they stand, cheap enough to be part of the key by which each call is looked up."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = deterministic and torch.is_deterministic_algorithms_warn_only_enabled()
    return deterministic, warn_only, cudnn_sdp_enabled(), flash_sdp_enabled()


class Switches(NamedTuple):
    """The defaults are PyTorch's."""

    deterministic: bool = False
    warn_only: bool = False
    cudnn: bool = True
    flash: bool = True

    @classmethod
    def for_call(cls, backend: str, device: torch.device, gradients: bool) -> "Switches":
        """Those that cannot affect this call keep their defaults, so ranks may differ in them."""
        deterministic, warn_only, cudnn, flash = read_switches()
        named = backend != "auto"
        return cls(
            deterministic=deterministic and gradients,
            warn_only=warn_only and gradients,
            cudnn=cudnn or named or device.type != "cuda",
            flash=flash or named,
        )

    def turned_off(self) -> dict[str, str]:
        """The backends that `auto` must leave alone, each with the call that says so."""
        calls = {}
        if not self.cudnn:
            calls["cudnn"] = "torch.backends.cuda.enable_cudnn_sdp(False)"
        if not self.flash:
            calls["torch"] = "torch.backends.cuda.enable_flash_sdp(False)"
        return calls

    def __str__(self) -> str:
        calls = list(self.turned_off().values())
        if self.deterministic:
            calls.append(f"torch.use_deterministic_algorithms(True{', warn_only=True' if self.warn_only else ''})")
        return " and ".join(calls) or "the defaults"
