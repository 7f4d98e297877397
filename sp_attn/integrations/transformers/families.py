"""Which models are accepted. Code outside attention that mixed tokens or counted them would be silently wrong."""

from typing import Any

from sp_attn.errors import UnsupportedError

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
    # A subclass is as good as its parent while it keeps the forward; FSDP makes one.
    author = next(cls for cls in type(model).__mro__ if "forward" in vars(cls))
    classes = [f"{family}ForCausalLM" for family in FAMILIES]
    if author.__name__ not in classes or not author.__module__.startswith("transformers.models."):
        raise UnsupportedError(
            f"the forward of {author.__module__}.{author.__name__} is not known to be exact on a shard of the tokens. "
            f"Use one of Transformers' {', '.join(classes)}, or call SPAttention in the model's own layers."
        )
