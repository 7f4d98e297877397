"""Which models and options can be parallelized."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from sp_attn import SPAttention, UnsupportedError, VideoSparse
from sp_attn.comm.group import GroupLike
from sp_attn.integrations.diffusers import internals
from sp_attn.integrations.diffusers.families import FAMILIES, Cut, Family, Join

# Any other value would make it another model.
_SET_BY_THE_MODEL = {"causal": False, "window_size": (-1, -1), "softmax_scale": None, "softcap": 0.0}


def family_of(model: Any) -> Family:
    name = type(model).__name__
    if not all(internals.read_plan(model)):
        raise UnsupportedError(
            f"{name} cannot be parallelized: it has no context-parallel plan that says where its tokens are split and "
            "gathered. Models with one include WanTransformer3DModel, FluxTransformer2DModel and "
            "QwenImageTransformer2DModel. If it wraps such a model, as DDP does, parallelize that one first."
        )
    stock: Any = next((kind for kind in type(model).__mro__ if kind.__name__ in FAMILIES), None)
    has_stock_plan = stock is not None and internals.plan_owner(model) is stock
    if stock is None or not (has_stock_plan or type(model).forward is stock.forward):
        return Family()  # the user's own code, with a plan for it
    family = FAMILIES[stock.__name__]
    if objection := family.objection(getattr(model, "config", {})):
        raise UnsupportedError(f"{name} cannot be parallelized exactly: {objection}. Run it on one device.")
    planned, needed = _entries_of_plan(model), _entries_of_plan(stock)
    if missing := [entry for entry in needed if entry not in planned]:
        names = [
            entry.name if isinstance(entry, Cut) and isinstance(entry.name, str) else entry.path for entry in missing
        ]
        raise UnsupportedError(
            f"{name} cannot be parallelized exactly: its _cp_plan lacks {', '.join(dict.fromkeys(names))}, as "
            f"{stock.__name__}'s own plan has them. Remove your _cp_plan, so that one applies."
        )
    return family if set(planned) == set(needed) else Family()


def _entries_of_plan(model: nn.Module | type) -> list[Cut | Join]:
    cuts, joins = internals.read_plan(model)
    return [*cuts, *joins]


def check_options(model: nn.Module, family: Family, group: GroupLike, options: Mapping[str, Any]) -> None:
    name, skip, sparse = type(model).__name__, options.get("skip_softmax"), options.get("sparse")
    if isinstance(sparse, VideoSparse):
        if not family.takes_video_sparse:
            raise UnsupportedError(f"sparse needs a WanTransformer3DModel, not a {name}; drop it")
        # The grid comes with the latents. For checking the options, any with enough tiles will do.
        sparse = replace(sparse, grid=sparse.grid or (sparse.tile[0] * (sparse.topk or 1), 1, 1))
    SPAttention(group, **{**options, "sparse": sparse})
    for option, neutral in _SET_BY_THE_MODEL.items():
        value = options.get(option, neutral)
        if (tuple(value) if option == "window_size" else value) != neutral:
            raise UnsupportedError(f"{option} is set by the model, and parallelize keeps its result; drop {option}")
    if skip is not None and family.order is None:
        raise UnsupportedError(
            f"skip_softmax needs the order of {name}'s tokens, which its plan does not give; drop it"
        )
    if skip is not None and skip.is_gated and family.timestep_unit is None:
        raise UnsupportedError(f"{name}'s timestep is not one time that falls from 1; drop disabled_until_timestep")


def refuse_interference(model: nn.Module, modules: Iterable[nn.Module]) -> None:
    if internals.has_own_parallelism(model):
        raise UnsupportedError("diffusers' enable_parallelism is on for this model; use either that or parallelize")
    for module in modules:
        for hook in internals.interfering_hooks(module):
            raise UnsupportedError(
                f"diffusers' {hook} cannot be used in a parallelized model, where it would see one rank's tokens only; "
                "remove it (for a cache, with disable_cache()). Pyramid Attention Broadcast and TaylorSeer work."
            )
