"""What steps are bound to, and what they work on when they run."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sp_attn.backends.base import KernelParams
from sp_attn.backends.select import Selection
from sp_attn.comm.group import Group
from sp_attn.features.video_sparse import VideoSparse
from sp_attn.plan.schedule.steps import Buffer
from sp_attn.support.devices import quick_allocator
from sp_attn.support.dtypes import accumulation_dtype


class Setup(NamedTuple):
    """What a schedule leaves open: the device, the dtype and the kernels."""

    params: KernelParams
    selection: Selection
    sparse: VideoSparse | None
    ranks_per_node: int
    dropout_p: float = 0.0
    documents: tuple[int, ...] | None = None  # as in `Problem`

    def dtype_of(self, buffer: Buffer) -> torch.dtype:
        if buffer.itemsize == 1:
            return torch.uint8 if buffer.is_rounded else torch.bool
        dtype = self.params.dtype
        return dtype if buffer.itemsize == dtype.itemsize else accumulation_dtype(dtype)

    def allocator(self, buffer: Buffer) -> Callable[[], Tensor]:
        return quick_allocator(buffer.shape, self.dtype_of(buffer), self.params.device)


class Context(NamedTuple):
    """For binding the steps of one program on one stream."""

    setup: Setup
    shared: dict[Any, Any]  # kernels and tables that several steps use


class Run(dict[Buffer, Tensor]):
    """One pass in progress: the tensor of each live buffer."""

    __slots__ = ("group", "streams", "transfers")

    group: Group
    streams: tuple[torch.cuda.Stream, torch.cuda.Stream]  # only where the schedule has two
    transfers: dict[Buffer, list[dist.Work]]  # in flight, by the buffer that receives


Action = Callable[[Run], None]
