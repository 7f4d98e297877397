"""Evaluating a FlexAttention `mask_mod`, which must be the same for all batch rows and heads."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sp_attn.errors import UnsupportedError

# These do not read a tensor's value. FlexAttention's own `and_masks`, `or_masks` and `noop_mask` call them on `b`.
_BLIND_METHODS = (Tensor.new_ones, Tensor.new_zeros, Tensor.new_full)


class _Unknown(Tensor):
    """Stands for `b` and `h`. No trial could show that a function ignores their values, so any use is refused."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attribute = getattr(getattr(function, "__self__", None), "__name__", "") in ("device", "dtype")
        if function not in _BLIND_METHODS and not is_attribute:
            raise UnsupportedError(
                "mask_mod uses b or h, but a Mask is the same for all batch rows and heads. Pass padding as key_mask, "
                "and give batch rows or heads with different masks a call each."
            )
        return torch.nn.Parameter.__torch_function__(function, types, args, kwargs or {})  # the plain call


def rows_of(mask_mod: Callable[..., Tensor], kv_len: int, device: torch.device) -> Callable[[int, int], Tensor]:
    from torch.nn.attention.flex_attention import create_mask

    unknown = torch.zeros((), dtype=torch.int64, device=device).as_subclass(_Unknown)

    def evaluate(start: int, stop: int) -> Tensor:
        def shifted(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
            visible = mask_mod(unknown, unknown, q_idx + start, kv_idx)
            if not isinstance(visible, Tensor) or visible.dtype != torch.bool or visible.ndim:
                got = f"{visible.dtype} {list(visible.shape)}" if isinstance(visible, Tensor) else repr(visible)
                raise TypeError(f"mask_mod must return one bool tensor for a pair, as q_idx >= kv_idx does; got {got}")
            return visible

        return create_mask(shifted, 1, 1, stop - start, kv_len, device)[0, 0]

    return evaluate


def device_for(mask_mod: Callable[..., Tensor]) -> torch.device:
    """The accelerator, which is where FlexAttention would call it, unless it reads tensors that are on the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None:
        try:
            rows_of(mask_mod, 1, accelerator)(0, 1)
            return accelerator
        except RuntimeError:  # any other fault is raised again on the CPU
            pass
    return torch.device("cpu")
