"""TensorRT-LLM's kernels, through FlashInfer: FMHA v2 on Hopper and TRT-LLM-gen on Blackwell."""

import importlib
import inspect
import math
import re
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from sp_attn.backends.base import HALF_DTYPES, Backend, Capabilities, Feature, KernelParams
from sp_attn.backends.flashinfer import INSTALL, SequenceKernel, from_log2, import_prefill
from sp_attn.errors import UnsupportedError
from sp_attn.kernels.tables import upload
from sp_attn.plan.geometry.blocks import Block, BlockRules

_HOPPER = Capabilities(
    devices=("cuda",),
    dtypes=(torch.bfloat16,),  # the fp16 kernels also accumulate in fp16, which loses long sums
    features=Feature.SOFTCAP | Feature.SKIP_SOFTMAX,
    rules=BlockRules("single"),
    archs=(90,),
    head_dims=(32, 40, 48, 64, 80, 96, 104, 128, 160, 192, 256),
)
_BLACKWELL = Capabilities(
    devices=("cuda",),
    dtypes=HALF_DTYPES,
    features=Feature.SKIP_SOFTMAX,
    rules=BlockRules("single"),
    archs=(100, 103, 107),
    head_dims=(128, 256),
    mixed_head_dims=((192, 128),),
)


class _TrtllmKernel(SequenceKernel):
    def __init__(self, blocks: tuple[Block, ...], params: KernelParams, limits: Capabilities) -> None:
        super().__init__(blocks, params, limits)
        rows, keys = self.block.rows, self.block.keys
        self.options = {
            "batch_size": 1,
            "max_q_len": rows,
            "seq_lens": upload([keys], params.device),
            "cum_seq_lens_q": upload([0, rows], params.device),
            "cum_seq_lens_kv": upload([0, keys], params.device),
            "window_left": -1,
            "bmm1_scale": float(params.scale),
            "bmm2_scale": 1.0,
            # The kernel divides this by the call's keys; 0 selects the dense kernel.
            "skip_softmax_threshold_scale_factor": (params.skip_threshold or 0.0) * keys,
        }


class FmhaV2Kernel(_TrtllmKernel):
    def __init__(self, blocks: tuple[Block, ...], params: KernelParams) -> None:
        super().__init__(blocks, params, _probe_hopper(_HOPPER))
        self.prefill = import_prefill("trtllm_fmha_v2_prefill")
        # The launcher picks its kernel for GPU 0, wherever it runs, and launches none without a match.
        if any(torch.cuda.get_device_capability(device) != (9, 0) for device in (params.device, 0)):
            raise UnsupportedError(
                f"TRT-LLM FMHA v2 needs both {params.device} and cuda:0 to be Hopper GPUs; "
                "hide the others with CUDA_VISIBLE_DEVICES, or use backend='auto'"
            )

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        # The launcher takes the K/V buffer's length from q's: it would read keys beyond that as zeros, and
        # read past the end of a shorter buffer. So both get one length, and the offsets say what is real.
        rows, tokens = len(q), max(len(q), len(k))
        out, stats = self.prefill.trtllm_fmha_v2_prefill(
            (_padded(q, tokens), _padded(torch.stack((k, v), 1), tokens)),
            input_layout="CONTIGUOUS_Q_KV",  # statistics with any other layout end the process
            # Holds the tile scheduler's counter, so calls on different streams must not share it.
            workspace_buffer=q.new_empty(1024, dtype=torch.uint8),
            max_kv_len=tokens,
            mask_mode="causal" if self.causal else "padding",  # an unknown mode would mean causal
            logits_soft_cap_scale=float(self.params.softcap),
            save_softmax_stats=True,
            **self.options,
        )
        # The largest score comes divided by sqrt(head_dim), and carries the scale only under a softcap.
        largest, total = stats[:rows].unbind(2)
        scale = math.sqrt(self.params.head_dim) * (1.0 if self.params.softcap else self.params.scale)
        return out if rows == tokens else out[:rows].clone(), total.log().add_(largest, alpha=scale)


def _padded(x: Tensor, tokens: int) -> Tensor:
    """Dense, since the launcher derives strides from shapes, and filled up to `tokens` with zeros."""
    if len(x) == tokens:
        return x.contiguous()
    padded = x.new_zeros(tokens, *x.shape[1:])
    padded[: len(x)] = x
    return padded


class TrtllmGenKernel(_TrtllmKernel):
    def __init__(self, blocks: tuple[Block, ...], params: KernelParams) -> None:
        super().__init__(blocks, params, _BLACKWELL)
        self.prefill = import_prefill("trtllm_ragged_attention_deepseek")
        # Two floats per row and head for the LSE, in tiles of 256 rows, then a 1 MiB guard and some scratch.
        self.workspace_bytes = 8 * params.heads * (self.block.rows + 256) + 2 * 2**20

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = self.prefill.trtllm_ragged_attention_deepseek(  # general attention, despite its name
            *(q.contiguous(), k.contiguous(), v.contiguous()),
            workspace_buffer=q.new_zeros(self.workspace_bytes, dtype=torch.uint8),
            max_kv_len=len(k),
            o_sf_scale=-1.0,
            enable_pdl=False,
            is_causal=self.causal,
            return_lse=True,
            **self.options,
        )
        return out, from_log2(lse)


@cache
def _built_head_dims() -> frozenset[int]:
    """For any other head dim FMHA v2 launches nothing and returns uninitialised memory.

    FlashInfer keeps the list in a local variable of its code generator, so it has to be read from the source.
    """
    generator = importlib.import_module("flashinfer.jit.attention.fmha_v2.fmha_library")
    listed = re.search(r"head_size_qk_warpspec_values = \[([\d,\s]+)\]", inspect.getsource(generator))
    if listed is None:
        raise ImportError("cannot tell which FMHA v2 head dims this FlashInfer builds; install version 0.7.8")
    return frozenset(map(int, re.findall(r"\d+", listed[1])))


def _probe_hopper(declared: Capabilities) -> Capabilities:
    import_prefill("trtllm_fmha_v2_prefill")
    return replace(declared, head_dims=tuple(sorted(_built_head_dims() & {*(declared.head_dims or ())})))


def _probe_blackwell(declared: Capabilities) -> Capabilities:
    import_prefill("trtllm_ragged_attention_deepseek")
    return declared


BACKENDS = (
    Backend(
        name="trtllm",
        label="TRT-LLM FMHA v2",
        capabilities=_HOPPER,
        kernel=FmhaV2Kernel,
        probe=_probe_hopper,
        install=INSTALL,
        ran_on="H100",
    ),
    Backend(
        name="trtllm",
        label="TRT-LLM-gen",
        capabilities=_BLACKWELL,
        kernel=TrtllmGenKernel,
        probe=_probe_blackwell,
        install="pip install flashinfer-python flashinfer-cubin",
    ),
)
