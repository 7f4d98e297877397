"""Sequence parallelism for diffusers' transformers, with one call. See docs/diffusers.md."""

from typing import Any, TypeVar

from torch import nn

from sp_attn import UnsupportedError
from sp_attn.comm.group import GroupLike
from sp_attn.integrations.diffusers import internals
from sp_attn.integrations.diffusers.model import ParallelModel
from sp_attn.integrations.diffusers.skipping import skipping_by_expert

__all__ = ["parallelize"]

Target = TypeVar("Target")


def parallelize(pipeline_or_transformer: Target, group: GroupLike = None, **options: Any) -> Target:
    """Split a transformer's tokens, or those of each transformer of a pipeline, over the ranks of `group`.

    Every rank then passes the same whole inputs and gets the whole output. `options` are `SPAttention`'s.
    The argument is changed in place and returned. A second call replaces the first.
    """
    pipeline = None if isinstance(pipeline_or_transformer, nn.Module) else pipeline_or_transformer
    experts = {"": pipeline_or_transformer} if pipeline is None else _transformers_of(pipeline)
    experts = {name: internals.unwrapped(model) for name, model in experts.items()}
    skipping = skipping_by_expert(experts, options.get("skip_softmax"))
    models = [ParallelModel(model, pipeline, group, options, skipping[name]) for name, model in experts.items()]
    for model in models:
        model.install()
    return pipeline_or_transformer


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
