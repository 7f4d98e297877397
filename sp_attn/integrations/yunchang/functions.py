"""yunchang's ring functions: those of ring-flash-attention, with softcap and a choice of kernel."""

from functools import partial
from typing import Any, NoReturn

from torch import nn

from sp_attn.errors import UnsupportedError
from sp_attn.integrations.ring_flash_attn.functions import FAMILIES, PACKINGS, Function, Options, make_function
from sp_attn.integrations.yunchang.kernels import AttnType, backend_for, refuse_processor

_OPTIONS = {
    "dropout_p": 0.0,
    "softmax_scale": None,
    "causal": False,
    "window_size": (-1, -1),
    "softcap": 0.0,
    "alibi_slopes": None,
    "deterministic": False,
    "return_attn_probs": False,
    "group": None,
}
# By the start of their names: the functions' family, their `ring_impl_type`, and their default kernel.
_WITH_A_CHOICE_OF_KERNEL = {
    "ring_flash_attn": ("ring_flash_attn", "basic", AttnType.FA),
    "zigzag_ring_flash_attn": ("zigzag_ring_flash_attn", "zigzag", AttnType.FA),
    "stripe_flash_attn": ("stripe_flash_attn", "strip", AttnType.FA),
    "ring_pytorch_attn": ("ring_flash_attn", "basic_pytorch", AttnType.FA),
    "ring_flashinfer_attn": ("ring_flash_attn", "basic_flashinfer", AttnType.FLASHINFER),
}


def ring_npu_flash_attn_func(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError(
        "yunchang's ring_npu_flash_attn_func keeps one ring step's result and drops the others, so it stands for no "
        "attention over the whole sequence; call ring_flash_attn_func with attn_type=AttnType.NPU"
    )


def _with_backend(
    ring_impl_type: str, attn_type: AttnType, attn_processor: nn.Module | None = None, **options: Any
) -> Options:
    refuse_processor(attn_processor)
    return {**options, "backend": backend_for(attn_type, ring_impl_type)}


def _make_functions() -> dict[str, Function]:
    functions: dict[str, Function] = {"ring_npu_flash_attn_func": ring_npu_flash_attn_func}
    for ending, tensors in PACKINGS.items():
        for stem in ("ring_flash_attn_varlen", "zigzag_ring_flash_attn_varlen"):
            name = f"{stem}_{ending}"
            functions[name] = make_function(name, FAMILIES[stem], tensors, _OPTIONS)
        for stem, (family, ring_impl_type, kernel) in _WITH_A_CHOICE_OF_KERNEL.items():
            name = f"{stem}_{ending}"
            defaults = {**_OPTIONS, "attn_type": kernel}
            if ending == "func":
                defaults["attn_processor"] = None
            translate = partial(_with_backend, ring_impl_type)
            functions[name] = make_function(name, FAMILIES[family], tensors, defaults, translate)
    del functions["ring_pytorch_attn_kvpacked_func"], functions["ring_pytorch_attn_qkvpacked_func"]  # it has none
    return functions


def _by_ring_impl_type(ending: str) -> dict[str, Function]:
    names = {kind: f"{stem}_{ending}" for stem, (_, kind, _) in _WITH_A_CHOICE_OF_KERNEL.items()}
    return {kind: FUNCTIONS[name] for kind, name in names.items() if name in FUNCTIONS}


FUNCTIONS = _make_functions()
RING_IMPL_DICT = {**_by_ring_impl_type("func"), "basic_npu": ring_npu_flash_attn_func}
RING_IMPL_QKVPACKED_DICT = _by_ring_impl_type("qkvpacked_func")
