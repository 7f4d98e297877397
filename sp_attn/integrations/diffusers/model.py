"""One parallelized transformer, and what happens around each of its forwards."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sp_attn import SPAttention
from sp_attn.comm.group import GroupLike, GroupRef
from sp_attn.integrations.diffusers import caches, support, verification, video_sparse
from sp_attn.integrations.diffusers.agreed import agreed_fields
from sp_attn.integrations.diffusers.attention_only import AttentionOnly
from sp_attn.integrations.diffusers.default_backend import is_mask_free, mask_free_backend
from sp_attn.integrations.diffusers.families import OWN_PLAN, Way
from sp_attn.integrations.diffusers.guidance import Guidance, half_of
from sp_attn.integrations.diffusers.planned import Plan
from sp_attn.integrations.diffusers.replaying import Replaying
from sp_attn.integrations.diffusers.signature import Signature
from sp_attn.integrations.diffusers.skipping import Clock, ExpertSkipping
from sp_attn.integrations.diffusers.step import CurrentStep, Step
from sp_attn.integrations.diffusers.streams import Streams
from sp_attn.integrations.diffusers.tracking import Tracking
from sp_attn.integrations.diffusers.tracking.tensor import whole
from sp_attn.integrations.diffusers.wrapping import SaveGuard, uncompiled
from sp_attn.integrations.nested import device_of, map_tensors
from sp_attn.integrations.step_check import StepCheck


class ParallelModel:
    def __init__(
        self,
        model: Any,
        pipeline: Any,
        group: GroupLike,
        guidance_degree: int,
        cuda_graphs: bool,
        options: Mapping[str, Any],
        skipping: ExpertSkipping,
    ) -> None:
        """Whatever can be refused is refused here, before the model is changed."""
        self._save_guard = SaveGuard(group is not None or guidance_degree > 1)  # first, so that pickle meets it first
        self._family = family = support.family_of(model)
        self.way = family.way
        self._guidance = None
        if guidance_degree > 1:
            self._guidance = Guidance(model, group, options)
            group = half_of(group)
        self._model, self._group = model, GroupRef(group)
        self._signature = Signature(model)
        self._skip, self._sparse = skipping.controls, options.get("sparse")
        support.check_options(model, family, group, {**options, "skip_softmax": self._skip})
        support.refuse_other_parallelism(model, family, dict(model.named_modules()))
        self._options: dict[str, Any] = {**options, "skip_softmax": None, "sparse": None, "check": False}
        self._check = StepCheck(group, options)
        self._is_mask_free = pipeline is not None and is_mask_free(type(pipeline).__name__)
        unit = family.timestep_unit
        self._clock = Clock(pipeline, unit) if self._skip and self._skip.is_gated and unit else None

        self._current = current = CurrentStep()
        self._outer_step: Step | None = None
        is_sparse = self._sparse is not None
        self._plan = Plan(model, family, current, skipping, is_sparse) if family.way is Way.PLANNED else None
        self._tracking = Tracking(family, current)
        self._attention_only = AttentionOnly(current)
        self._verifier = verification.Verifier(model, self._group, self._check, current)
        self._replaying = Replaying(model, family, current, self._check, self._skip) if cuda_graphs else None
        self._handles: list[Any] = []  # each has `remove()`

    def install(self) -> None:
        model, handles = self._model, self._handles
        if earlier := vars(model).get(support.ATTRIBUTE):
            earlier.uninstall()
        setattr(model, support.ATTRIBUTE, self)
        handles.append(model.register_forward_pre_hook(self._take_turn, with_kwargs=True))
        handles.append(model.register_forward_pre_hook(self._begin, with_kwargs=True))
        if self._plan:
            self._plan.attach()
        else:
            support.send_attention_to_pytorch(model)
        if self._family.way is Way.ATTENTION_ONLY:
            handles += self._attention_only.attach(model)
        if self._replaying:
            handles.append(self._replaying.attach())
        handles.append(model.register_forward_hook(self._finish))
        handles.append(model.register_forward_hook(self._end, always_call=True))
        handles.append(model.register_forward_hook(self._check.end_turn, always_call=True))
        if self._guidance:
            handles += self._guidance.attach()

    def uninstall(self) -> None:
        for handle in reversed(self._handles):
            handle.remove()
        self._tracking.detach()
        if self._plan:
            self._plan.detach()
        if self._replaying:
            self._replaying.forget()

    def verify(self, inputs: dict[str, Any]) -> float:
        with self._guidance.paused() if self._guidance else nullcontext():
            return self._verifier.verify(inputs)

    @uncompiled
    def _take_turn(self, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        self._check.end_turn()  # no hook runs after Ctrl-C, so the turn of a forward that it ended is given up here
        if self._family == OWN_PLAN:
            self._verifier.verify_plan_once(args, kwargs)
        self._check.take_turn()

    @uncompiled
    def _begin(self, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        self._outer_step = self._current.step  # a backward's, if this forward is being recomputed
        arguments = self._signature.named(args, kwargs)
        left_out = self._plan.take_layers_left_out() if self._plan else []
        with self._check.forward() as fields:
            fields["layers left out of the last forward (a cache must decide alike on all ranks)"] = left_out
            way = self._prepare(arguments, fields)
            self._current.step = self._new_step(way, arguments, fields)
        if self._plan:
            self._plan.attach_boundaries()
        return self._signature.as_given(arguments, args, kwargs)

    def _prepare(self, arguments: dict[str, Any], fields: dict[str, Any]) -> Way:
        """Check the model and its arguments, which may have changed since `parallelize`, and choose the way."""
        model, family, plan = self._model, self._family, self._plan
        modules = dict(model.named_modules())
        support.refuse_other_parallelism(model, family, modules)
        support.refuse_arguments(model, family, arguments)
        step_caches = caches.caches_of(model, family, modules)
        caches.keep_cache_dit_from_averaging(model)
        way = self._current.forced_way or support.way_under(step_caches, family)
        fields["way of splitting"] = way.value
        fields["step caches"] = [cache.name for cache in step_caches]
        if plan:
            plan.check_unchanged(modules)
            plan.prepare_mask(arguments)
            if way is Way.PLANNED and self._group.resolve().size > 1:
                plan.refuse_mixing_in_blocks(modules)
        else:
            support.check_attention_goes_to_pytorch(modules)
        if way is Way.TRACKED:
            self._tracking.attach(model, modules)
        elif way is Way.PLANNED:
            self._tracking.detach()
        if self._replaying and not self._current.is_check:
            self._replaying.admit(arguments, step_caches)
        return way

    def _new_step(self, way: Way, arguments: dict[str, Any], fields: dict[str, Any]) -> Step:
        model, group, options = self._model, self._group.group, dict(self._options)
        device, is_check = device_of(arguments), self._current.is_check
        quantization = options.pop("quantization", None) if is_check else options.get("quantization")
        has_backend = options.get("backend", "auto") != "auto" or (quantization and quantization.kernel)
        if self._sparse is not None and not is_check:
            options["sparse"] = video_sparse.on_grid(self._sparse, arguments["hidden_states"], model.config.patch_size)
        elif self._is_mask_free and self._family.order and not is_check and not has_backend:
            options["backend"] = mask_free_backend(model, device, group)
        build = partial(SPAttention, group, **options)
        timestep: Tensor | None = self._clock.time(arguments.get("timestep")) if self._clock else None
        layers = self._plan.layers if self._plan else []
        fields.update(agreed_fields(model, arguments, device))
        fields["dtypes of the weights"] = {str(p.dtype) for p in (layers[0].module if layers else model).parameters()}
        fields["backend of this forward"] = options.get("backend", "auto")
        fields["layers that skip"] = self._skip, [layer.name for layer in layers if layer.skips]
        fields["time of the skip-softmax gate"] = None if timestep is None else float(timestep)
        skipping = build(skip_softmax=self._skip) if self._skip and not is_check else None
        streams = Streams(self._family, self._group)
        return Step(way, self._group, streams, build, build(), skipping, timestep, is_check, torch.is_grad_enabled())

    @uncompiled
    def _finish(self, model: nn.Module, args: tuple, output: Any) -> Any:
        step = self._current.get()
        if step.way is Way.TRACKED:
            return map_tensors(whole, output)
        if step.way is Way.ATTENTION_ONLY:
            self._attention_only.warn_if_nothing_was_split(model, step)
        elif step.way is Way.PLANNED and self._plan:
            self._plan.check_layers_ran()
        return output

    @uncompiled
    def _end(self, model: nn.Module, args: tuple, output: Any) -> None:
        self._current.resume_in_backward(output)
        self._current.step, self._outer_step = self._outer_step, None
