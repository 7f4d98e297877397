"""When a pipeline's `backend="auto"` means the TRT-LLM kernel. This has not run on a Blackwell GPU."""

import warnings
from typing import Any

import torch

from sp_attn import Layout, SPAttention, UnsupportedError
from sp_attn.backends.select import UNUSABLE
from sp_attn.comm.group import GroupLike

# These never give attention a mask, which that kernel cannot take. A subclass may, so names must match exactly.
MASK_FREE_PIPELINES = frozenset(
    {
        "WanPipeline",
        "WanDMDPipeline",
        "WanImageToVideoPipeline",
        "WanVACEPipeline",
        "WanS2VPipeline",
        "MiniMaxH3Pipeline",
        "MiniMaxH3ModularPipeline",
    }
)
_HEAD_DIM = 128


def is_mask_free(pipeline_name: str | None) -> bool:
    return pipeline_name in MASK_FREE_PIPELINES


def mask_free_backend(model: Any, device: torch.device, group: GroupLike) -> str:
    suits = _is_blackwell(device) and model.config.attention_head_dim == _HEAD_DIM and not torch.is_grad_enabled()
    return "trtllm" if suits and _trtllm_runs(device, model.dtype, group) else "auto"


def _is_blackwell(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 10


def _trtllm_runs(device: torch.device, dtype: torch.dtype, group: GroupLike) -> bool:
    token = torch.empty(1, 1, 1, _HEAD_DIM, device=device, dtype=dtype)
    try:
        SPAttention(group, backend="trtllm").explain(token, token, token, Layout.replicated(1, group))
    except UnsupportedError as error:
        if UNUSABLE in str(error):  # FlashInfer is there, but too old or without its kernels
            warnings.warn(
                f"sp_attn passes over the kernel that it would prefer for this pipeline: {error}", stacklevel=1
            )
        return False
    return True
