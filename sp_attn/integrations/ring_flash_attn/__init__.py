"""ring-flash-attention's functions on `SPAttention`, without that package. See docs/ring-flash-attn.md."""

from sp_attn.errors import UnsupportedError
from sp_attn.integrations.ring_flash_attn.functions import FAMILIES, PACKINGS, Function, make_function
from sp_attn.integrations.ring_flash_attn.llama3 import llama3_flash_attn_prepare_cu_seqlens

_OPTIONS = {
    "dropout_p": 0.0,
    "softmax_scale": None,
    "causal": False,
    "window_size": (-1, -1),
    "alibi_slopes": None,
    "deterministic": False,
    "return_attn_probs": False,
    "group": None,
}
_FUNCTIONS = {
    f"{stem}_{ending}": make_function(f"{stem}_{ending}", family, tensors, _OPTIONS)
    for stem, family in FAMILIES.items()
    for ending, tensors in PACKINGS.items()
}

__all__ = ["llama3_flash_attn_prepare_cu_seqlens", *_FUNCTIONS]


def __getattr__(name: str) -> Function:
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    if name in ("substitute_hf_flash_attn", "update_ring_flash_attn_params"):
        raise UnsupportedError(
            f"{name} is not offered, since it patches every model in the process; call "
            "sp_attn.integrations.transformers.parallelize(model), and pass whole batches"
        )
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
