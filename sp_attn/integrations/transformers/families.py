"""Which models are accepted. Code outside attention that mixed tokens or counted them would be silently wrong."""

import inspect
from collections.abc import Sequence
from typing import Any

from sp_attn.errors import UnsupportedError
from sp_attn.integrations.token_mixing import refuse_token_mixing

# Each is compared with its stock self in the tests.
FAMILIES = (
    *("Cohere2", "Gemma", "Gemma2", "Gemma3", "GptOss", "Granite", "Llama", "Mistral", "Mixtral", "Olmo2", "Olmo3"),
    *("Phi3", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe", "SmolLM3"),
)
_LAYER_TYPES = {"full_attention", "sliding_attention"}


def require_supported(model: Any) -> None:
    name = type(model).__name__
    if not hasattr(type(model), "config_class"):
        raise TypeError(
            f"parallelize takes a Transformers causal language model; got {name}. Call it before wrapping the model "
            "in DistributedDataParallel, torch.compile or an adapter."
        )
    other_layers = sorted(set(getattr(model.config, "layer_types", None) or ()) - _LAYER_TYPES)
    if other_layers or getattr(model, "_is_stateful", False):
        raise UnsupportedError(
            f"{name} has layers that are not full or sliding-window attention ({', '.join(other_layers) or 'state'}). "
            "A recurrent, linear-attention, convolution or chunked layer would see only this rank's tokens."
        )
    classes = [f"{family}ForCausalLM" for family in FAMILIES]
    _require_stock_forward(model, f"one of Transformers' {', '.join(classes)}", classes)
    layers = model.base_model.layers
    for module in (model.base_model, *layers, *(layer.self_attn for layer in layers if hasattr(layer, "self_attn"))):
        _require_stock_forward(module, "the stock layers, which may be wrapped after parallelize")


def refuse_mixing_layers(model: Any, with_head: bool) -> None:
    """Before each sharded forward, since adapters come after `parallelize`. The head gets a shard only for a loss."""
    for name in ("embed_tokens", "layers", "norm"):
        refuse_token_mixing(getattr(model.base_model, name).named_modules(prefix=name))
    if with_head:
        refuse_token_mixing(model.lm_head.named_modules(prefix="lm_head"))


def _require_stock_forward(module: Any, remedy: str, classes: Sequence[str] = ()) -> None:
    """Goes by the function, so a subclass that keeps it passes (FSDP makes one), and a patched class does not."""
    forward = inspect.unwrap(module.forward)
    source, name = getattr(forward, "__module__", ""), getattr(forward, "__qualname__", repr(forward))
    if not source.startswith("transformers.models.") or (classes and name.removesuffix(".forward") not in classes):
        raise UnsupportedError(
            f"the forward of {type(module).__name__} ({source}.{name}) is not known to be exact on a shard of the "
            f"tokens. Use {remedy}, or call SPAttention in layers of your own."
        )
