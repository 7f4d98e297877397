"""Splitting by a context-parallel plan: the hooks and layers of one model, and what would make them wrong."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from sp_attn import UnsupportedError
from sp_attn.integrations.diffusers import internals, masks, video_sparse
from sp_attn.integrations.diffusers.families import Family
from sp_attn.integrations.diffusers.layer import Layer
from sp_attn.integrations.diffusers.skipping import ExpertSkipping
from sp_attn.integrations.diffusers.splitting import boundaries
from sp_attn.integrations.diffusers.step import CurrentStep
from sp_attn.integrations.diffusers.support import PARALLELIZE_AGAIN
from sp_attn.integrations.token_mixing import refuse_token_mixing


class Plan:
    def __init__(
        self, model: nn.Module, family: Family, current: CurrentStep, skipping: ExpertSkipping, is_sparse: bool
    ) -> None:
        self._model, self._family, self._is_sparse = model, family, is_sparse
        self._boundaries = boundaries(model, family, current)
        attention_modules = self._attention_among(dict(model.named_modules()))
        self.layers = [Layer(name, module, family, current) for name, module in attention_modules.items()]
        if not self.layers:
            raise UnsupportedError(f"{type(model).__name__} has no attention module with a processor to parallelize")
        for layer in self.layers:
            layer.skips = skipping.skips(layer.name)
        names = [layer.name for layer in self.layers]
        self._projections = video_sparse.missing_projections(model, names) if is_sparse else {}
        self._gate_hooks: list[RemovableHandle] = []
        self._all_layers_ran = False

    def attach(self) -> None:
        model = self._model
        while self._projections:
            owner, projection = self._projections.popitem()
            internals.unwrapped(model.get_submodule(owner)).add_module(video_sparse.PROJECTION, projection)
        for layer in self.layers:
            layer.attach()
            if self._is_sparse:
                self._gate_hooks.append(layer.attach_gate(video_sparse.gate_owner(model, layer.name)))
        self.attach_boundaries()

    def attach_boundaries(self) -> None:
        for boundary in self._boundaries:
            boundary.attach(self._model)

    def detach(self) -> None:
        for handle in self._gate_hooks:
            handle.remove()
        for boundary in self._boundaries:
            boundary.detach()

    def take_layers_left_out(self) -> list[str]:
        """Those that did not run since the last call."""
        left_out = [layer.name for layer in self.layers if not layer.ran]
        for layer in self.layers:
            layer.ran = False
        return left_out

    def check_unchanged(self, modules: Mapping[str, nn.Module]) -> None:
        if self._attention_among(modules) != {layer.name: layer.module for layer in self.layers}:
            raise RuntimeError(
                f"attention modules were added, removed or replaced after parallelize. {PARALLELIZE_AGAIN}"
            )
        for layer in self.layers:
            if not internals.is_routed(layer.module.processor, layer):
                raise RuntimeError(
                    f"the attention processor or backend of {layer.name} was replaced after parallelize, so it would "
                    f"attend to this rank's tokens only. {PARALLELIZE_AGAIN}"
                )

    def refuse_mixing_in_blocks(self, modules: Mapping[str, nn.Module]) -> None:
        """A block is what holds a split attention module. Around the blocks, convolutions see whole latents."""
        split = {layer.module for layer in self.layers}
        names = [name for name, module in modules.items() if module in split]  # with those of any wrappers
        blocks = tuple(f"{name.rpartition('.')[0] or name}." for name in names)
        refuse_token_mixing(modules.items(), blocks)

    def prepare_mask(self, arguments: dict[str, Any]) -> None:
        holder = self._family.mask_holder
        if holder and (mask := (arguments.get(holder) or {}).get("attention_mask")) is not None:
            tokens = sum(arguments[name].shape[1] for name in ("encoder_hidden_states", "hidden_states"))
            if mask.shape[-1] != tokens:
                raise ValueError(f"attention_mask must cover text and image, {tokens} keys; got {list(mask.shape)}")
            arguments[holder] = {**arguments[holder], "attention_mask": masks.as_bool(mask)}

    def check_layers_ran(self) -> None:
        """After the first forward only, since a cache may leave layers out of later ones."""
        for layer in () if self._all_layers_ran else self.layers:
            if not layer.ran and not getattr(layer.module, "is_cross_attention", False):
                raise UnsupportedError(
                    f"{type(layer.module.processor).__name__} in {layer.name} did not call dispatch_attention_fn with "
                    "its backend and parallel config, so it may have attended to this rank's tokens only. Run every "
                    f"layer in the first forward, with a processor that passes both. {layer.remedy}"
                )
        self._all_layers_ran = True

    def _attention_among(self, modules: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
        """The attention modules whose keys are split, by the names that a checkpoint has."""
        found = {internals.plain_name(name): m for name, m in modules.items() if hasattr(type(m), "set_processor")}
        return {name: module for name, module in found.items() if fnmatchcase(name, self._family.layers)}
