"""The stock generate(), run by every rank, with the ranks kept in step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

import torch

from sp_attn import Layout
from sp_attn.errors import UnsupportedError
from sp_attn.integrations.transformers.inputs import by_name

_SETTLED = "_sp_attn_settled"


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
        fields.update({f"generate({name}=)": value for name, value in _settings(model, arguments).items()})
    with _random_state_of_first_rank(model) if state.group.resolve().size > 1 else nullcontext():
        try:
            outputs = stock(*args, **kwargs)
        except Exception as error:
            if _SETTLED in vars(error):
                raise
            with state.check.step():
                raise
    with state.check.step() as fields:
        fields["generate() has ended, with the tokens"] = getattr(outputs, "sequences", outputs)
    return outputs


def _settings(model: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Tensors are compared in each forward. Objects, such as a streamer, may differ among ranks."""
    settings = {}
    for config in (model.generation_config, arguments.get("generation_config")):
        if config is not None:
            settings.update({name: value for name, value in config.to_dict().items() if value is not None})
    settings.update({name: value for name, value in arguments.items() if hasattr(model.generation_config, name)})
    if settings.get("max_time") is not None:
        raise UnsupportedError("max_time would stop each rank by its own clock; use max_new_tokens")
    return {name: value for name, value in settings.items() if value is not None and not name.startswith("_")}


def align_random_state(model: Any) -> None:
    """All ranks go on from the first's state. Dropout on shards of unequal length moves theirs apart."""
    group = model._sp_attn_state.group
    everyone = Layout.contiguous(group.resolve().size, group.group)
    for generator in _generators_of(model):
        states = everyone.gather(generator.get_state().to(model.device).unsqueeze(0), dim=0)
        generator.set_state(states[0].to("cpu", copy=True))


def _generators_of(model: Any) -> list[torch.Generator]:
    """Sampling happens where the ids are."""
    if model.device.type == "cpu":
        return [torch.default_generator]
    return [torch.default_generator, torch.get_device_module(model.device).default_generators[model.device.index]]


@contextmanager
def _random_state_of_first_rank(model: Any) -> Iterator[None]:
    """All ranks draw what the first draws. A rank that had a random stream of its own returns to it."""
    state = model._sp_attn_state
    before = {generator: generator.get_state() for generator in _generators_of(model)}
    align_random_state(model)
    replaced = {generator: own for generator, own in before.items() if not torch.equal(own, generator.get_state())}
    was_generating, state.is_generating = state.is_generating, True
    try:
        yield
    finally:
        state.is_generating = was_generating
        for generator, own in replaced.items():
            generator.set_state(own)
