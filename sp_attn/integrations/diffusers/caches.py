"""Step caches, which reuse one denoising step's work in later ones: which are on, and what each needs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import nn

from sp_attn import UnsupportedError
from sp_attn.integrations.diffusers import authorship, internals
from sp_attn.integrations.diffusers.families import Family
from sp_attn.integrations.diffusers.wrapping import Around


class Cache(NamedTuple):
    name: str
    reads_tokens: bool  # it decides by the values of all tokens, and not by the step's number alone
    keeps_branches_apart: bool  # it has a state for each name given to diffusers' `cache_context`


# By their files in diffusers.hooks.
_DIFFUSERS_CACHES = {
    "first_block_cache": Cache("First Block Cache", reads_tokens=True, keeps_branches_apart=True),
    "sea_cache": Cache("SeaCache", reads_tokens=True, keeps_branches_apart=True),
    "faster_cache": Cache("FasterCache", reads_tokens=True, keeps_branches_apart=False),
    "mag_cache": Cache("MagCache", reads_tokens=False, keeps_branches_apart=True),
    "taylorseer_cache": Cache("TaylorSeer", reads_tokens=False, keeps_branches_apart=True),
    "text_kv_cache": Cache("the text KV cache", reads_tokens=False, keeps_branches_apart=True),
    "pyramid_attention_broadcast": Cache("Pyramid Attention Broadcast", reads_tokens=False, keeps_branches_apart=False),
}
_HOOKS_THAT_MOVE_WEIGHTS = ("group_offloading", "layerwise_casting")
_CALIBRATION = Cache("MagCache's calibration", reads_tokens=True, keeps_branches_apart=True)
_CACHE_DIT = Cache("cache-dit", reads_tokens=True, keeps_branches_apart=False)
# That is how TeaCache and its like are applied. Nothing is known of the new code, so assume the most.
PATCHED_FORWARD = Cache("a forward that was replaced", reads_tokens=True, keeps_branches_apart=False)


def caches_of(model: nn.Module, family: Family, modules: Mapping[str, nn.Module]) -> list[Cache]:
    """It refuses diffusers' other hooks, which replace attention or split tensors."""
    found = []
    for name, module in modules.items():
        for source, hook in internals.hooks_of(module):
            if source in _DIFFUSERS_CACHES:
                calibrates = source == "mag_cache" and hook.config.calibrate
                found.append(_CALIBRATION if calibrates else _DIFFUSERS_CACHES[source])
            elif source not in _HOOKS_THAT_MOVE_WEIGHTS:
                raise UnsupportedError(
                    f"diffusers' {type(hook).__name__} on {name or 'the model'} cannot be used in a parallelized "
                    "model, where it would see one rank's tokens only; remove it"
                )
    if internals.cache_dit_manager(model):
        found.append(_CACHE_DIT)
    elif any(map(authorship.is_patched, (model, *family.blocks_in(model)))):
        found.append(PATCHED_FORWARD)
    return list(dict.fromkeys(found))


def branch_of(modules: Mapping[str, nn.Module]) -> str | None:
    """The name under which diffusers' caches keep the coming forward's state."""
    names = (internals.cache_context_of(hook) for module in modules.values() for _, hook in internals.hooks_of(module))
    return next(filter(None, names), None)


def keep_cache_dit_from_averaging(model: nn.Module) -> None:
    """In any distributed job it averages its measure over the world. Here each rank's is of all tokens already."""
    manager = internals.cache_dit_manager(model)
    if manager and not isinstance(manager.similarity, Around):
        Around(manager, "similarity", _on_this_rank)


def _on_this_rank(similarity: Callable[..., bool], /, *args: Any, **kwargs: Any) -> bool:
    return similarity(*args, **{**kwargs, "parallelized": False})


@contextmanager
def bypassed(model: nn.Module) -> Iterator[None]:
    """Inside, forwards neither use the caches of diffusers and cache-dit nor change their state."""
    with ExitStack() as stack:
        for module in model.modules():
            for source, hook in internals.hooks_of(module):
                if source in _DIFFUSERS_CACHES:
                    stack.enter_context(internals.hook_bypassed(hook))
        if internals.cache_dit_manager(model):
            stack.enter_context(internals.cache_dit_bypassed(model))
        yield
