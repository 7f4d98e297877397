"""`parallelize`: changing one model in place."""

import copy
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

from torch import nn

from sp_attn import Layout
from sp_attn.comm.group import GroupLike
from sp_attn.integrations.transformers import attention, forward, generation
from sp_attn.integrations.transformers.families import require_supported
from sp_attn.integrations.transformers.loss import ShardedLoss
from sp_attn.integrations.transformers.state import State, state_of

Model = TypeVar("Model", bound=nn.Module)


def parallelize(model: Model, group: GroupLike = None, **options: Any) -> Model:
    """Make a causal language model share each sequence among the ranks of `group`, and return it.

    Every rank then passes the same whole batch. `options` are those of `SPAttention` that the model leaves open.
    """
    require_supported(model)
    if state_of(model) is not None:
        raise ValueError("this model is already parallelized; for another group or other options, load it again")
    _install(model, State(group, options))
    return model


def last_layout(model: nn.Module) -> Layout:
    """Which tokens each rank held in the model's latest forward: the layout of the logits, if it had labels."""
    state = next(filter(None, map(state_of, model.modules())), None)
    if state is None or state.last_layout is None:
        raise ValueError("the model has no layout yet; call parallelize(model) and run a forward first")
    return state.last_layout


def _install(model: Any, state: State) -> None:
    _own_config(model)
    model.set_attn_implementation(attention.register())
    model.loss_function = ShardedLoss(model.loss_function)
    model._sp_attn_state = model.base_model._sp_attn_state = state
    _wrap(model, "forward", forward.of_language_model)
    _wrap(model.base_model, "forward", forward.of_decoder)
    _wrap(model, "generate", generation.generate_in_step)
    _wrap(model, "init_continuous_batching", generation.refuse_continuous_batching)


def _own_config(model: Any) -> None:
    """The config names the attention function, and other models may have been built from the same object."""
    shared, own = model.config, copy.deepcopy(model.config)
    for module in model.modules():
        if getattr(module, "config", None) is shared:
            module.config = own


def _wrap(module: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Hooks would miss adapters, which call `forward` directly. All lives on the module, so deep copies work."""
    stock = f"_sp_attn_stock_{name}"

    @functools.wraps(getattr(type(module), name))  # generate() and Trainer read the signature
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        check = self._sp_attn_state.check
        check.take_turn()
        try:
            return replacement(self, getattr(self, stock), *args, **kwargs)
        finally:
            check.end_turn()

    setattr(module, stock, getattr(module, name))
    setattr(module, name, MethodType(method, module))
