"""An `Accelerator` that deals batches to groups of ranks, and gathers one result from each group."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderDispatcher
from accelerate.utils import gather_object, recursively_apply, slice_tensors
from torch import Tensor

from sp_attn.errors import UnsupportedError


class GroupedAccelerator(Accelerator):
    sp_attn_degree: int
    _counts_groups = False

    @property
    def group_count(self) -> int:
        return self.state.num_processes // self.sp_attn_degree

    @property
    def group_index(self) -> int:
        return self.state.process_index // self.sp_attn_degree

    @property
    def leads_group(self) -> bool:
        return self.state.process_index % self.sp_attn_degree == 0

    @contextmanager
    def counting_groups(self) -> Iterator[None]:
        """Inside, a process is a group. Outside it is a rank, since FSDP2 picks who writes a checkpoint that way."""
        before, self._counts_groups = self._counts_groups, True
        try:
            yield
        finally:
            self._counts_groups = before

    @property
    def num_processes(self) -> int:
        return self.group_count if self._counts_groups else self.state.num_processes

    @property
    def process_index(self) -> int:
        return self.group_index if self._counts_groups else self.state.process_index

    def prepare_data_loader(
        self, data_loader: Any, device_placement: Any = None, slice_fn_for_dispatch: Any = None
    ) -> Any:
        seeding = data_loader.worker_init_fn
        if isinstance(seeding, functools.partial) and "rank" in seeding.keywords:  # Trainer seeds workers by rank
            data_loader.worker_init_fn = functools.partial(seeding, rank=self.group_index)
        cut = functools.partial(self._cut_for_group, slice_fn_for_dispatch or slice_tensors)
        with self.counting_groups():
            return self.dispatch_by_group(super().prepare_data_loader(data_loader, device_placement, cut))

    def dispatch_by_group(self, loader: Any) -> Any:
        """Rank 0 reads an iterable dataset and sends out a batch for each process, which it counts by itself."""
        if isinstance(loader, DataLoaderDispatcher):
            rank = self.state.process_index
            loader.state = SimpleNamespace(num_processes=self.group_count, process_index=rank, device=self.device)
        return loader

    def _cut_for_group(self, cut: Any, batch: Any, rows: slice, process_index: int, num_processes: int) -> Any:
        """`rows` is the part of a dispatched batch that has this rank's number. We take the one with its group's."""
        if num_processes != self.group_count:
            raise UnsupportedError(
                "the data loader was rebuilt to deal by rank, as older releases of transformers do when they resume "
                "on an iterable dataset. Upgrade transformers, or set accelerator_config={'dispatch_batches': False}."
            )
        size = rows.stop - rows.start
        start = size * self.group_index if rows.start else 0  # the loader also takes the first rows, to fill a batch
        return cut(batch, slice(start, start + size), process_index=self.group_index, num_processes=num_processes)

    def align_random_state(self) -> None:
        """On a CPU, dropout on shards of unequal length moves the state that also shuffles the data."""
        if self.device.type == "cpu" and self.sp_attn_degree > 1:
            torch.set_rng_state(self._from_each_group(torch.get_rng_state())[self.group_index].clone())

    def gather(self, tensor: Any) -> Any:
        return recursively_apply(lambda x: self._from_each_group(torch.atleast_1d(x)).flatten(0, 1), tensor)

    def gather_object(self, objects: Any) -> list[Any]:
        return gather_object(objects if self.leads_group else [])

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        # One process leaves tensors as they are, where several would list their rows.
        if (use_gather_object and self.group_count > 1) or not _holds_only_tensors(input_data):
            return super().gather_for_metrics(input_data if self.leads_group else [], use_gather_object=True)
        return super().gather_for_metrics(input_data)  # which calls our `gather`

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        if reduction == "sum" and not self.leads_group:
            tensor = recursively_apply(torch.zeros_like, tensor)
        return super().reduce(tensor, reduction, scale)  # copies change neither a mean nor a maximum

    def _from_each_group(self, x: Tensor) -> Tensor:
        """[groups, *x.shape], from each group's first rank. A gather over all ranks would be `degree` times as big."""
        stacked = x.new_zeros(self.group_count, *x.shape)
        if self.leads_group:
            stacked[self.group_index] = x.detach()
        if self.state.num_processes > 1 and stacked.numel():
            dist.all_reduce(stacked.view(-1).view(torch.uint8))  # each byte is zero on all ranks but one
        return stacked


def _holds_only_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda x: x, data, error_on_other_type=True)
    except TypeError:
        return False
    return True
