"""`parallelize`: changing one model in place."""

import copy
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar, cast

from torch import nn

from sp_attn import Layout
from sp_attn.comm.group import GroupLike
from sp_attn.integrations.transformers import (
    attention,
    forward,
    generation,
    heads,
    latent,
    parts,
    recurrent,
    temperature,
    vision,
)
from sp_attn.integrations.transformers.acceptance import require_language_model
from sp_attn.integrations.transformers.current import follow_step_argument
from sp_attn.integrations.transformers.loss import ShardedLoss
from sp_attn.integrations.transformers.state import State, state_of
from sp_attn.support.checks import flag

Model = TypeVar("Model", bound=nn.Module)


def parallelize(
    model: Model,
    group: GroupLike = None,
    *,
    chunked_loss: bool | None = None,
    cuda_graphs: bool = False,
    **options: Any,
) -> Model:
    """Make a language model share each sequence among the ranks of `group`, and return it.

    Every rank then passes the same whole batch. `options` are those of `SPAttention` that the model leaves open.
    `chunked_loss` keeps the loss from holding all logits; it is on by default.
    With `cuda_graphs`, the steps that add one token to a cache are replayed from a CUDA graph.
    """
    require_language_model(model)
    if any(map(state_of, model.modules())):
        raise ValueError("this model is already parallelized; for another group or other options, load it again")
    if chunked_loss is not None and flag("chunked_loss", chunked_loss) and not cast(Any, model).can_generate():
        raise ValueError(f"{type(model).__name__} has no loss over a vocabulary to chunk; drop chunked_loss")
    if flag("cuda_graphs", cuda_graphs) and not cast(Any, model).can_generate():
        raise ValueError(f"{type(model).__name__} has no decode steps to replay; drop cuda_graphs")
    decoder = parts.decoder_of(model)
    decoder_name = next(name for name, module in model.named_modules() if module is decoder)
    _install(model, decoder, State(group, options, decoder_name, cuda_graphs), chunked_loss)
    return model


def last_layout(model: nn.Module) -> Layout:
    """Which tokens each rank held in the model's latest forward: the layout of the logits, if it had labels."""
    state = next(filter(None, map(state_of, model.modules())), None)
    if state is None or state.last_layout is None:
        raise ValueError("the model has no layout yet; call parallelize(model) and run a forward first")
    return state.last_layout


def _install(model: Any, decoder: Any, state: State, chunked_loss: bool | None) -> None:
    _own_config(model)
    # `set_attn_implementation` goes by a class's source text. The probe goes by what the layers do.
    decoder.config.get_text_config()._attn_implementation = attention.register()
    model._sp_attn_state = decoder._sp_attn_state = state
    _wrap(decoder, "forward", forward.of_decoder)
    heads.give_pooler_all_tokens(decoder)
    recurrent.install(decoder)
    latent.install(decoder)
    temperature.install(decoder)
    for owner, name in list(vision.encoders_of(model, decoder)):
        owner._sp_attn_state = state
        _wrap(owner, name, vision.encode_in_shares)
    for block in parts.blocks_with_handled_layers(decoder):
        block.forward = functools.partial(follow_step_argument, block.forward)
    if model is not decoder:
        _wrap(model, "forward", forward.of_model)
    if model.can_generate():
        model.loss_function = ShardedLoss(model.loss_function, chunked_loss is not False)
        _wrap(model, "generate", generation.generate_in_step)
        _wrap(model, "init_continuous_batching", generation.refuse_continuous_batching)


def _own_config(model: Any) -> None:
    """The config names the attention function, and other models may have been built from the same object."""
    copies: dict[int, Any] = {}  # by the id of each original, the configs inside it included
    original = model.config
    copy.deepcopy(original, copies)
    for module in model.modules():
        if "config" in vars(module):
            module.config = copies.get(id(module.config), module.config)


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
