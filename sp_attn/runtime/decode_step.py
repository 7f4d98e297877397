"""A decode step on a reserved cache: append, attend to this rank's keys, one exchange, and one merge.

It has no schedule, since nothing in it depends on the cache's length, which the kernels read on the device.
"""

import torch
from torch import Tensor

from sp_attn.backends.select import Choice
from sp_attn.comm.group import Group
from sp_attn.comm.transfer import Exchange
from sp_attn.errors import UnsupportedError
from sp_attn.kernels.decode import CacheBuffers, StepKernels, StepShape
from sp_attn.kernels.decode.plain import PlainStep
from sp_attn.plan.model import Reach
from sp_attn.support.devices import is_capturing
from sp_attn.support.dtypes import autocast_device


class DecodeStep:
    def __init__(self, shape: StepShape, choice: Choice) -> None:
        """`choice` is of Triton, or of the plain maths."""
        self.shape = shape
        self.backend = choice.backend
        self._kernels: StepKernels = PlainStep(shape)
        if self.backend.name == "triton":
            from sp_attn.kernels.decode.launch import TritonStep

            self._kernels = TritonStep(shape)
        ranks = shape.slots.size
        part_elements = shape.batch * shape.tokens * shape.heads * (shape.value_dim + 1)
        sizes = tuple((peer, part_elements) for peer in range(ranks))
        self._exchange = Exchange(sizes, sizes, Reach(ranks), ranks)
        self._has_run = False

    def listing(self) -> list[str]:
        exchange = ["Merge(parts -> part)", "Send(part -> parts, to all)"] if self.shape.slots.size > 1 else []
        steps = ["Append(k, v -> cache)", "Attend(q, cache -> parts)", *exchange, "Merge(parts -> out, lse)"]
        return ["steps, which read the cache's length on the device", *(f"  {step}" for step in steps)]

    def run(
        self,
        group: Group,
        cache: CacheBuffers,
        used_slots: int,
        qkv: tuple[Tensor, Tensor, Tensor],
        key_mask: Tensor | None,
        sinks: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """All ranks pass the same tokens, and get the same bits. `key_mask` is [batch, tokens]."""
        q, k, v = (x if x.stride(3) == 1 else x.clone(memory_format=torch.contiguous_format) for x in qkv)
        if q.is_cuda and q.get_device() != torch.cuda.current_device():
            with torch.cuda.device(q.device):  # Triton launches on the current device
                return self.run(group, cache, used_slots, qkv, key_mask, sinks)
        if self.backend.name != "triton" and (device_type := autocast_device(q)):
            with torch.autocast(device_type, enabled=False):
                return self.run(group, cache, used_slots, qkv, key_mask, sinks)
        if not self._has_run and is_capturing(q):
            raise UnsupportedError(
                "a decode step cannot run for the first time during CUDA graph capture. Warm up first: run one step "
                "of the same shapes just before the capture, and crop its tokens off if you do not want them."
            )

        kernels = self._kernels
        kernels.append(cache, k, v, key_mask)
        parts = kernels.attend(cache, q, used_slots)
        if group.size > 1:
            message = kernels.for_each_rank(parts)
            parts = torch.empty_like(message)
            for work in self._exchange.start(group, message.view(-1), parts.view(-1)):
                work.wait()
        self._has_run = True
        return kernels.finish(parts, sinks)
