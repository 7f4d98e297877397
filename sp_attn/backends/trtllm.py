"""TensorRT-LLM's kernels, through FlashInfer: FMHA v2 on Hopper and TRT-LLM-gen on Blackwell."""

import importlib
import math
from functools import cache

import torch
from torch import Tensor

from sp_attn.backends.base import HALF_DTYPES, Backend, Capabilities, Feature, KernelParams
from sp_attn.backends.flashinfer import INSTALL, SequenceKernel, from_log2, import_prefill, probe_prefill
from sp_attn.errors import UnsupportedError
from sp_attn.kernels.tables import upload
from sp_attn.plan.geometry.blocks import Block, BlockRules

_HOPPER = Capabilities(
    devices=("cuda",),
    dtypes=(torch.bfloat16,),  # the fp16 kernels also accumulate in fp16, which loses long sums
    features=Feature.SOFTCAP | Feature.SKIP_SOFTMAX,
    rules=BlockRules("single"),
    archs=(90,),
    # Those that FlashInfer builds. For any other, FMHA v2 launches nothing and returns uninitialised memory.
    head_dims=(32, 40, 48, 64, 80, 96, 104, 128, 160, 192, 256),
    most_vanishing_keys=32,  # a whole first tile of them makes the largest score -inf, which it does not guard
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
        super().__init__(blocks, params, _HOPPER)
        self.prefill = import_prefill()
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
        self.prefill = import_prefill()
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
def _kernels_are_downloaded() -> bool:
    """FlashInfer ships no TRT-LLM-gen kernel. It fetches each at first use, and without a network it fails mid-call."""
    root = importlib.import_module("flashinfer.jit.env").FLASHINFER_CUBIN_DIR
    folder = root / importlib.import_module("flashinfer.artifacts").ArtifactPath.TRTLLM_GEN_FMHA
    index = folder / "checksums.txt"  # each line is a checksum and a file's name
    if not index.is_file():
        return False
    return all((folder / name).is_file() for name in index.read_text().split()[1::2] if name.endswith(".cubin"))


def _probe_blackwell(declared: Capabilities) -> Capabilities:
    import_prefill()
    if not _kernels_are_downloaded():
        raise ImportError("FlashInfer's TRT-LLM-gen kernels have not been downloaded")
    return declared


BACKENDS = (
    Backend(
        name="trtllm",
        label="TRT-LLM FMHA v2",
        capabilities=_HOPPER,
        kernel=FmhaV2Kernel,
        probe=probe_prefill,
        install=INSTALL,
        ran_on="H100",
    ),
    Backend(
        name="trtllm",
        label="TRT-LLM-gen",
        capabilities=_BLACKWELL,
        kernel=TrtllmGenKernel,
        probe=_probe_blackwell,
        install=f"{INSTALL}, then run `flashinfer download-kernels`",
    ),
)
