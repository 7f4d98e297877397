"""The stock generate(), run by every rank, with the ranks kept in step."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor

from sp_attn import Layout
from sp_attn.errors import UnsupportedError
from sp_attn.integrations.graphs.refusals import refuse
from sp_attn.integrations.transformers.cache import MASK_HAS_CHANGED
from sp_attn.integrations.transformers.inputs import CACHE_NAMES, by_name

_SETTLED = "_sp_attn_settled"
_PROMPTS = ("inputs", "input_ids", "inputs_embeds", "attention_mask")
_DRAFTING = ("assistant_model", "assistant_early_exit", "is_assistant", "prompt_lookup_num_tokens", "use_mtp")
# Drafts are cropped off the cache again, and a caller who holds it may crop any number of tokens.
_CROPPING = (*_DRAFTING, "custom_generate", "return_dict_in_generate", *CACHE_NAMES)


class Generation:
    """One call of generate(). It vouches for the steps on its own tokens, and checks them all when it ends."""

    def __init__(self, arguments: dict[str, Any], settings: dict[str, Any]) -> None:
        prompts = (arguments.get(name) for name in _PROMPTS)
        length = max((x.shape[1] for x in prompts if isinstance(x, Tensor) and x.ndim > 1), default=1)
        self.prompt_length = math.inf if arguments.get("custom_generate") else length
        given = settings | arguments
        in_use = {name for name in _CROPPING if given.get(name) not in (None, False)}
        self.drafts = not in_use.isdisjoint(_DRAFTING)
        self.frees_old_tokens = not in_use
        self._mask_has_changed: Tensor | bool = False

    def note_mask(self, has_changed: Tensor) -> None:
        self._mask_has_changed = has_changed | self._mask_has_changed

    def check_masks(self) -> None:
        if self._mask_has_changed:
            raise UnsupportedError(f"generate() hid one of its own tokens, or its {MASK_HAS_CHANGED}")


def generate_in_step(model: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return _generate(model, stock, args, kwargs)
    except Exception as error:
        settle(error)  # an assistant's generate() runs inside another's
        raise


def settle(error: Exception) -> None:
    """Keep generate() from reporting an error: the other ranks have it already, or are in a collective."""
    vars(error)[_SETTLED] = True


def refuse_continuous_batching(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError(
        "a parallelized model cannot use continuous batching or its paged cache, which each rank would schedule by "
        "itself. Call generate() on a left-padded batch, without cache_implementation."
    )


def _generate(model: Any, stock: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """The ranks meet at the end too, where one that stops or fails alone finds the others at their next forward."""
    state = model._sp_attn_state
    with state.check.step() as fields:
        arguments = by_name(stock, args, kwargs)
        settings = _settings(model, arguments)
        fields.update({f"generate({name}=)": value for name, value in settings.items()})
        if state.graphs is not None and settings.get("use_cache") is False:
            refuse("generate() without a cache, whose every step is longer than the last", "Pass use_cache=True")
    generation = Generation(arguments, settings)
    device = _device_of(model, arguments)
    sampling = _random_state_of_first_rank(state, device) if state.group.resolve().size > 1 else nullcontext()
    with sampling, _in_progress(generation, state):
        try:
            outputs = stock(*args, **kwargs)
        except Exception as error:
            if _SETTLED in vars(error):
                raise
            with state.check.step():
                raise
    with state.check.step() as fields:
        generation.check_masks()
        fields["generate() has ended, with the tokens"] = getattr(outputs, "sequences", outputs)
    return outputs


@contextmanager
def _in_progress(generation: Generation, state: Any) -> Iterator[None]:
    outer, state.generation = state.generation, generation
    try:
        yield
    finally:
        state.generation = outer


def _settings(model: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Tensors are compared in the forward that takes them. Objects, such as a streamer, may differ among ranks."""
    settings = {}
    for config in (model.generation_config, arguments.get("generation_config")):
        if config is not None:
            settings.update({name: value for name, value in config.to_dict().items() if value is not None})
    settings.update({name: value for name, value in arguments.items() if hasattr(model.generation_config, name)})
    if settings.get("max_time") is not None:
        raise UnsupportedError("max_time would stop each rank by its own clock; use max_new_tokens")
    return {name: value for name, value in settings.items() if value is not None and not name.startswith("_")}


def _device_of(model: Any, arguments: dict[str, Any]) -> torch.device:
    """Where the ids are sampled. A model whose first weights are offloaded names no real device."""
    prompts = (arguments.get(name) for name in _PROMPTS if model.device.type == "meta")
    return next((x.device for x in prompts if isinstance(x, Tensor)), model.device)


def align_random_state(state: Any, device: torch.device) -> None:
    """All ranks go on from the first's state. Dropout on shards of unequal length moves theirs apart."""
    group = state.group
    everyone = Layout.contiguous(group.resolve().size, group.group)
    for generator in _generators_of(device):
        states = everyone.gather(generator.get_state().to(device).unsqueeze(0), dim=0)
        generator.set_state(states[0].to("cpu", copy=True))


def _generators_of(device: torch.device) -> list[torch.Generator]:
    if device.type == "cpu":
        return [torch.default_generator]
    return [torch.default_generator, torch.get_device_module(device).default_generators[device.index]]


@contextmanager
def _random_state_of_first_rank(state: Any, device: torch.device) -> Iterator[None]:
    """All ranks draw what the first draws. A rank that had a random stream of its own returns to it."""
    before = {generator: generator.get_state() for generator in _generators_of(device)}
    align_random_state(state, device)
    replaced = {generator: own for generator, own in before.items() if not torch.equal(own, generator.get_state())}
    try:
        yield
    finally:
        for generator, own in replaced.items():
            generator.set_state(own)
