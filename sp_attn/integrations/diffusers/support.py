"""Which way a model is split, and which models, options and arguments are refused."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from sp_attn import SPAttention, UnsupportedError, VideoSparse
from sp_attn.comm.group import GroupLike
from sp_attn.integrations.diffusers import internals
from sp_attn.integrations.diffusers.caches import PATCHED_FORWARD, Cache
from sp_attn.integrations.diffusers.families import FAMILIES, OWN_PLAN, Cut, Family, Join, Way

ATTRIBUTE = "_sp_attn"  # of a parallelized model
PARALLELIZE_AGAIN = "Call parallelize again after such a change."

# Any other value would make it another model.
_SET_BY_THE_MODEL = {"causal": False, "window_size": (-1, -1), "softmax_scale": None, "softcap": 0.0, "dropout_p": 0.0}


def family_of(model: Any) -> Family:
    name = type(model).__name__
    stock: Any = next((kind for kind in type(model).__mro__ if kind.__name__ in FAMILIES), None)
    family = Family(Way.ATTENTION_ONLY) if stock is None else FAMILIES[stock.__name__]
    has_plan = all(internals.read_plan(model))
    has_stock_plan = stock is not None and internals.plan_owner(model) is stock
    if not has_plan:
        return replace(family, way=Way.TRACKED) if family.way is Way.PLANNED else family
    if stock is None or not (has_stock_plan or type(model).forward is stock.forward):
        return OWN_PLAN  # the user's own code, with a plan for it
    if family.way is not Way.PLANNED:
        if has_stock_plan:  # one that is not exact
            return family
        if family.against_any_plan:
            raise UnsupportedError(
                f"{name} cannot be parallelized exactly by a plan: {family.against_any_plan}. Remove your _cp_plan."
            )
        return OWN_PLAN
    if family.plan_fits and not family.plan_fits(model.config):
        return replace(family, way=Way.TRACKED)
    planned, needed = _entries_of_plan(model), _entries_of_plan(stock)
    if missing := [entry for entry in needed if entry not in planned]:
        names = [
            entry.name if isinstance(entry, Cut) and isinstance(entry.name, str) else entry.path for entry in missing
        ]
        raise UnsupportedError(
            f"{name} cannot be parallelized exactly: its _cp_plan lacks {', '.join(dict.fromkeys(names))}, as "
            f"{stock.__name__}'s own plan has them. Remove your _cp_plan, so that one applies."
        )
    return family if set(planned) == set(needed) else OWN_PLAN


def _entries_of_plan(model: nn.Module | type) -> list[Cut | Join]:
    cuts, joins = internals.read_plan(model)
    return [*cuts, *joins]


def check_options(model: nn.Module, family: Family, group: GroupLike, options: Mapping[str, Any]) -> None:
    name, skip, sparse = type(model).__name__, options.get("skip_softmax"), options.get("sparse")
    if isinstance(sparse, VideoSparse):
        if not (family.takes_video_sparse and family.way is Way.PLANNED):
            raise UnsupportedError(f"sparse needs a WanTransformer3DModel, not a {name}; drop it")
        # The grid comes with the latents. For checking the options, any with enough tiles will do.
        sparse = replace(sparse, grid=sparse.grid or (sparse.tile[0] * (sparse.topk or 1), 1, 1))
    SPAttention(group, **{**options, "sparse": sparse})
    for option, neutral in _SET_BY_THE_MODEL.items():
        value = options.get(option, neutral)
        if (tuple(value) if option == "window_size" else value) != neutral:
            raise UnsupportedError(f"{option} is set by the model, and parallelize keeps its result; drop {option}")
    if skip is not None and family.way is not Way.PLANNED:
        raise UnsupportedError(f"skip_softmax needs a model that is split by its plan, which {name} is not; drop it")
    if skip is not None and family.order is None:
        raise UnsupportedError(
            f"skip_softmax needs the order of {name}'s tokens, which its plan does not give; drop it"
        )
    if skip is not None and skip.is_gated and family.timestep_unit is None:
        raise UnsupportedError(f"{name}'s timestep is not one time that falls from 1; drop disabled_until_timestep")


def refuse_other_parallelism(model: nn.Module, family: Family, modules: Mapping[str, nn.Module]) -> None:
    if internals.has_own_parallelism(model):
        raise UnsupportedError("diffusers' enable_parallelism is on for this model; use either that or parallelize")
    if family.way is not Way.ATTENTION_ONLY:
        return
    for name, module in modules.items():
        if name and (ATTRIBUTE in vars(module) or isinstance(module, SPAttention)):
            raise UnsupportedError(f"{name} is sequence-parallel already, so do not parallelize the model around it")


def refuse_arguments(model: nn.Module, family: Family, arguments: Mapping[str, Any]) -> None:
    for name in family.refused_arguments:
        if arguments.get(name) is not None:
            raise UnsupportedError(
                f"{name} is not supported in a parallelized {type(model).__name__}, since it picks tokens by their "
                "place on one rank; leave it None"
            )


def way_under(caches: list[Cache], family: Family) -> Way:
    """A cache that decides by all tokens needs them tracked, since a plan would show it one rank's."""
    readers = [cache for cache in caches if cache.reads_tokens]
    if family.way is not Way.PLANNED or not readers:
        return family.way
    if family != OWN_PLAN:
        return Way.TRACKED
    if readers == [PATCHED_FORWARD]:  # the plan may have been written for it, and is verified with it
        return Way.PLANNED
    raise UnsupportedError(
        f"{readers[0].name} decides by all tokens, but under your own _cp_plan it would see one rank's only. Remove "
        "the plan, or use a cache that decides by the step, such as MagCache or TaylorSeer."
    )


def send_attention_to_pytorch(model: nn.Module) -> None:
    """Without a plan, attention is found by its calls of `scaled_dot_product_attention`."""
    for module in model.modules():
        processor = getattr(module, "processor", None)
        if internals.can_choose_backend(processor):
            own: Any = copy.copy(processor)  # one object may serve other layers, or other models
            internals.use_pytorchs_attention(own)
            module.processor = own


def check_attention_goes_to_pytorch(modules: Mapping[str, nn.Module]) -> None:
    for name, module in modules.items():
        if internals.uses_another_backend(vars(module).get("processor")):
            raise RuntimeError(f"the attention backend of {name} was replaced after parallelize. {PARALLELIZE_AGAIN}")
