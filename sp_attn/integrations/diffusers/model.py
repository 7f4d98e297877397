"""One parallelized transformer: its hooks and layers, and what happens around each forward."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sp_attn import SPAttention, UnsupportedError
from sp_attn.comm.group import GroupLike, GroupRef
from sp_attn.integrations.diffusers import internals, masks, video_sparse
from sp_attn.integrations.diffusers.agreed import agreed_fields
from sp_attn.integrations.diffusers.default_backend import is_mask_free, mask_free_backend
from sp_attn.integrations.diffusers.layer import Layer
from sp_attn.integrations.diffusers.skipping import Clock, ExpertSkipping
from sp_attn.integrations.diffusers.splitting import boundaries
from sp_attn.integrations.diffusers.step import CurrentStep, Step
from sp_attn.integrations.diffusers.streams import Streams
from sp_attn.integrations.diffusers.support import check_options, family_of, refuse_interference
from sp_attn.integrations.step_check import StepCheck
from sp_attn.integrations.token_mixing import refuse_token_mixing

_ATTRIBUTE = "_sp_attn"
_REMEDY = "Call parallelize again after such a change."


class ParallelModel:
    def __init__(
        self, model: Any, pipeline: Any, group: GroupLike, options: Mapping[str, Any], skipping: ExpertSkipping
    ) -> None:
        """Whatever can be refused is refused here, before the model is changed."""
        self._model, self._group = model, GroupRef(group)
        self._family = family = family_of(model)
        self._skip, self._sparse = skipping.controls, options.get("sparse")
        check_options(model, family, group, {**options, "skip_softmax": self._skip})
        attention_modules = self._survey(dict(model.named_modules()))
        self._options: dict[str, Any] = {**options, "skip_softmax": None, "sparse": None, "check": False}
        self._check = StepCheck(group, options)
        self._is_mask_free = pipeline is not None and is_mask_free(type(pipeline).__name__)
        unit = family.timestep_unit
        self._clock = Clock(pipeline, unit) if self._skip and self._skip.is_gated and unit else None

        self._current = CurrentStep()
        self._outer_step: Step | None = None
        self._positional = internals.positional_names(model)
        self._boundaries = boundaries(model, family, self._current)
        self._layers = [Layer(name, module, family, self._current) for name, module in attention_modules.items()]
        if not self._layers:
            raise UnsupportedError(f"{type(model).__name__} has no attention module with a processor to parallelize")
        for layer in self._layers:
            layer.skips = skipping.skips(layer.name)
        names = [layer.name for layer in self._layers]
        self._projections = {} if self._sparse is None else video_sparse.missing_projections(model, names)
        self._handles: list[RemovableHandle] = []
        self._all_layers_ran = False

    def install(self) -> None:
        model = self._model
        if earlier := vars(model).get(_ATTRIBUTE):
            earlier.uninstall()
        setattr(model, _ATTRIBUTE, self)
        while self._projections:
            owner, projection = self._projections.popitem()
            internals.unwrapped(model.get_submodule(owner)).add_module(video_sparse.PROJECTION, projection)
        for layer in self._layers:
            layer.attach()
            if self._sparse is not None:
                self._handles.append(layer.attach_gate(video_sparse.gate_owner(model, layer.name)))
        # No hook runs after Ctrl-C, so the turn of a forward that it ended is given up by the next.
        self._handles.append(model.register_forward_pre_hook(self._check.end_turn))
        self._handles.append(model.register_forward_pre_hook(self._check.take_turn))
        self._handles.append(model.register_forward_pre_hook(self._begin, with_kwargs=True))
        for boundary in self._boundaries:
            boundary.attach(model)
        self._handles.append(model.register_forward_hook(self._check_layers_ran))
        self._handles.append(model.register_forward_hook(self._end, always_call=True))
        self._handles.append(model.register_forward_hook(self._check.end_turn, always_call=True))

    def uninstall(self) -> None:
        for handle in self._handles:
            handle.remove()
        for boundary in self._boundaries:
            boundary.detach()

    def _survey(self, modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
        """Of all the model's modules, those of attention whose keys are split. It refuses hooks too."""
        refuse_interference(self._model, modules.values())
        found = {internals.plain_name(name): m for name, m in modules.items() if hasattr(type(m), "set_processor")}
        return {name: module for name, module in found.items() if fnmatchcase(name, self._family.layers)}

    @torch.compiler.disable
    def _begin(self, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        self._outer_step = self._current.step  # a backward's, if this forward is being recomputed
        arguments = {**dict(zip(self._positional, args, strict=False)), **kwargs}
        left_out = [layer.name for layer in self._layers if not layer.ran]
        for layer in self._layers:
            layer.ran = False
        with self._check.forward() as fields:
            fields["layers left out of the last forward (a cache must decide alike on all ranks)"] = left_out
            modules = dict(model.named_modules())
            self._check_unchanged(modules)
            self._refuse_mixing_in_blocks(modules)
            self._prepare(arguments)
            self._current.step = self._new_step(arguments, fields)
        for boundary in self._boundaries:
            boundary.attach(model)
        given = tuple(arguments[name] for name in self._positional[: len(args)])
        return (*given, *args[len(given) :]), {name: arguments[name] for name in kwargs}

    def _refuse_mixing_in_blocks(self, modules: dict[str, nn.Module]) -> None:
        """A block is what holds a split attention module. Around the blocks, convolutions see whole latents."""
        if self._group.resolve().size > 1:
            split = {layer.module for layer in self._layers}
            names = [name for name, module in modules.items() if module in split]  # with those of any wrappers
            blocks = tuple(f"{name.rpartition('.')[0] or name}." for name in names)
            refuse_token_mixing(modules.items(), blocks)

    def _check_unchanged(self, modules: dict[str, nn.Module]) -> None:
        if self._survey(modules) != {layer.name: layer.module for layer in self._layers}:
            raise RuntimeError(f"attention modules were added, removed or replaced after parallelize. {_REMEDY}")
        for layer in self._layers:
            if not internals.is_routed(layer.module.processor, layer):
                raise RuntimeError(
                    f"the attention processor or backend of {layer.name} was replaced after parallelize, so it would "
                    f"attend to this rank's tokens only. {_REMEDY}"
                )

    def _prepare(self, arguments: dict[str, Any]) -> None:
        for name in self._family.refused_arguments:
            if arguments.get(name) is not None:
                raise UnsupportedError(
                    f"{name} is not supported in a parallelized {type(self._model).__name__}, since it picks tokens by "
                    "their place on one rank; leave it None"
                )
        holder = self._family.mask_holder
        if holder and (mask := (arguments.get(holder) or {}).get("attention_mask")) is not None:
            tokens = sum(arguments[name].shape[1] for name in ("encoder_hidden_states", "hidden_states"))
            if mask.shape[-1] != tokens:
                raise ValueError(f"attention_mask must cover text and image, {tokens} keys; got {list(mask.shape)}")
            arguments[holder] = {**arguments[holder], "attention_mask": masks.as_bool(mask)}

    def _new_step(self, arguments: dict[str, Any], fields: dict[str, Any]) -> Step:
        model, group, options = self._model, self._group.group, dict(self._options)
        device = next((x.device for x in arguments.values() if isinstance(x, Tensor)), torch.device("cpu"))
        if self._sparse is not None:
            options["sparse"] = video_sparse.on_grid(self._sparse, arguments["hidden_states"], model.config.patch_size)
        elif self._is_mask_free and self._family.order and options.get("backend", "auto") == "auto":
            options["backend"] = mask_free_backend(model, device, group)
        build = partial(SPAttention, group, **options)
        timestep = self._clock.time(arguments.get("timestep")) if self._clock else None
        fields.update(agreed_fields(model, arguments, device))
        fields["dtypes of the weights"] = {str(p.dtype) for p in self._layers[0].module.parameters()}
        fields["backend of this forward"] = options.get("backend", "auto")
        fields["layers that skip"] = self._skip, [layer.name for layer in self._layers if layer.skips]
        fields["time of the skip-softmax gate"] = None if timestep is None else float(timestep)
        skipping = build(skip_softmax=self._skip) if self._skip else None
        return Step(Streams(self._family, self._group), build, build(), skipping, timestep)

    @torch.compiler.disable
    def _check_layers_ran(self, model: nn.Module, args: tuple, output: Any) -> None:
        """In the first forward only, since a cache may leave layers out of later ones."""
        for layer in () if self._all_layers_ran else self._layers:
            if not layer.ran and not getattr(layer.module, "is_cross_attention", False):
                raise UnsupportedError(
                    f"{type(layer.module.processor).__name__} in {layer.name} did not call dispatch_attention_fn with "
                    "its backend and parallel config, so it may have attended to this rank's tokens only. Use the "
                    "model's default processor, or one that passes both, and run every layer in the first forward."
                )
        self._all_layers_ran = True

    @torch.compiler.disable
    def _end(self, model: nn.Module, args: tuple, output: Any) -> None:
        self._current.resume_in_backward(output)
        self._current.step, self._outer_step = self._outer_step, None
