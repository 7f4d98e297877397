"""yunchang's names for kernels, and the backends that they stand for."""

from enum import Enum

from torch import nn

from sp_attn.errors import UnsupportedError


class AttnType(Enum):
    AITER = "aiter"
    FA = "fa"
    FA3 = "fa3"
    FLASHINFER = "flashinfer"
    TORCH_MATH = "torch_math"
    TORCH_FLASH = "torch_flash"
    TORCH_EFFICIENT = "torch_efficient"
    TORCH_CUDNN = "torch_cudnn"
    SAGE_AUTO = "sage_auto"
    SAGE_FP16 = "sage_fp16"
    SAGE_FP16_TRITON = "sage_fp16_triton"
    SAGE_FP8 = "sage_fp8"
    SAGE_FP8_SM90 = "sage_fp8_sm90"
    SPARSE_SAGE = "sparse_sage"
    NPU = "npu"

    @classmethod
    def from_string(cls, s: str) -> "AttnType":
        return cls(s)


_BACKENDS = {
    AttnType.FA: "auto",  # yunchang's default, so it states no choice
    AttnType.FA3: "fa3",
    AttnType.FLASHINFER: "flashinfer",
    AttnType.TORCH_MATH: "reference",
    AttnType.TORCH_FLASH: "torch",
    AttnType.TORCH_CUDNN: "cudnn",
    AttnType.NPU: "ascend",
}
# Values of `ring_impl_type` that name a kernel library, with its kernels, the default first.
LIBRARY_RINGS = {
    "basic_pytorch": (AttnType.TORCH_FLASH, AttnType.TORCH_CUDNN, AttnType.TORCH_MATH),
    "basic_flashinfer": (AttnType.FLASHINFER,),
    "basic_npu": (AttnType.NPU,),
}


def refuse_processor(attn_processor: nn.Module | None) -> None:
    if attn_processor is not None:
        raise UnsupportedError("attn_processor belongs to sparse SageAttention, which is not offered; drop it")


def backend_for(attn_type: AttnType, ring_impl_type: str) -> str:
    if not isinstance(attn_type, AttnType):
        raise TypeError(f"attn_type must be an AttnType from {__package__}, such as AttnType.FA; got {attn_type!r}")
    if attn_type not in _BACKENDS:
        raise UnsupportedError(f"sp_attn has no kernel for {attn_type}; use one of {', '.join(map(str, _BACKENDS))}")
    allowed = LIBRARY_RINGS.get(ring_impl_type, (attn_type,))
    if attn_type is not AttnType.FA and attn_type not in allowed:
        raise ValueError(
            f"ring_impl_type={ring_impl_type!r} and {attn_type} name different kernels; use ring_impl_type='basic'"
        )
    return _BACKENDS[allowed[0] if attn_type is AttnType.FA else attn_type]
