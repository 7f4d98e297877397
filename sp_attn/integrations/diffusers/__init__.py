"""Sequence parallelism for diffusers' transformers, with one call. See docs/diffusers.md."""

import warnings
from typing import Any, TypeVar

from torch import nn

from sp_attn import UnsupportedError
from sp_attn.comm.group import GroupLike
from sp_attn.integrations.diffusers import decoding, internals, support
from sp_attn.integrations.diffusers.families import Way
from sp_attn.integrations.diffusers.model import ParallelModel
from sp_attn.integrations.diffusers.skipping import skipping_by_expert
from sp_attn.support.checks import flag, integer

__all__ = ["parallelize", "verify"]

Target = TypeVar("Target")


def parallelize(
    pipeline_or_transformer: Target,
    group: GroupLike = None,
    *,
    guidance_degree: int = 1,
    cuda_graphs: bool = False,
    **options: Any,
) -> Target:
    """Split a transformer's tokens, or those of each transformer of a pipeline, over the ranks of `group`.

    Every rank then passes the same whole inputs and gets the whole output. With `guidance_degree=2`, each half of
    the ranks runs one branch of classifier-free guidance. A pipeline's tiled VAE decode is spread over all ranks.
    With `cuda_graphs`, a transformer's forward is captured once for each shape of its inputs, and then replayed.
    `options` are `SPAttention`'s. The argument is changed in place and returned. A second call replaces the first.
    """
    if integer("guidance_degree", guidance_degree, minimum=1) > 2:
        raise ValueError(f"guidance_degree must be 1 or 2; got {guidance_degree}")
    pipeline = None if isinstance(pipeline_or_transformer, nn.Module) else pipeline_or_transformer
    experts = {"": pipeline_or_transformer} if pipeline is None else _transformers_of(pipeline)
    experts = {name: internals.unwrapped(model) for name, model in experts.items()}
    skipping = skipping_by_expert(experts, options.get("skip_softmax"))
    models = [
        ParallelModel(
            model, pipeline, group, guidance_degree, flag("cuda_graphs", cuda_graphs), options, skipping[name]
        )
        for name, model in experts.items()
    ]
    unknown = [
        expert for expert, model in zip(experts.values(), models, strict=True) if model.way is Way.ATTENTION_ONLY
    ]
    for kind in dict.fromkeys(type(expert).__name__ for expert in unknown):
        warnings.warn(
            f"only the attention of {kind} is split, which is the slower way: every rank runs all its other layers. "
            "sp_attn has no full splitting for this class; a _cp_plan of your own would give it one.",
            stacklevel=2,
        )
    for model in models:
        model.install()
    if (vae := getattr(pipeline, "vae", None)) is not None:
        decoding.spread_tiles(internals.unwrapped(vae), group, options.get("timeout"))
    return pipeline_or_transformer


def verify(model: nn.Module, **inputs: Any) -> float:
    """Run a parallelized transformer split and unsplit, and return the largest relative difference of its outputs.

    Collective. If a module differs by more than rounding, every rank raises `UnsupportedError` naming the first.
    """
    parallel = getattr(internals.unwrapped(model), support.ATTRIBUTE, None)
    if parallel is None:
        raise ValueError("verify takes a parallelized transformer, such as pipeline.transformer after parallelize")
    if any(name.startswith("kv_cache") and value is not None for name, value in inputs.items()):
        raise ValueError("verify runs the model several times, which would change a kv_cache; pass none")
    return parallel.verify(inputs)


def _transformers_of(pipeline: Any) -> dict[str, nn.Module]:
    kind = type(pipeline).__name__
    if not hasattr(type(pipeline), "components"):
        raise TypeError(f"parallelize takes a diffusers pipeline or its transformer; got {kind}")
    found = {
        name: part for name, part in vars(pipeline).items() if "transformer" in name and isinstance(part, nn.Module)
    }
    if not found:
        raise UnsupportedError(f"{kind} has no transformer to parallelize. UNets are not supported.")
    return found
