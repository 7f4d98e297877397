"""The only collective that moves tokens."""

import torch.distributed as dist
from torch import Tensor

from sp_attn.comm.group import Group


class Transfer:
    """An all-to-all of flat buffers, in flight on the group's own stream."""

    def __init__(self, group: Group | None, message: Tensor, send_sizes: list[int], receive_sizes: list[int]) -> None:
        """With no group, nothing leaves this rank and the message is its own reply."""
        self._work = None
        self._buffers = [message]  # both must live until the transfer ends
        if group is not None:
            self._buffers.append(message.new_empty(sum(receive_sizes)))
            self._work = dist.all_to_all_single(
                self._buffers[-1], message, receive_sizes, send_sizes, group=group.handle, async_op=True
            )

    def wait(self) -> Tensor:
        """Make the current stream wait, and hand over what arrived."""
        if self._work is not None:
            self._work.wait()
        received = self._buffers[-1]
        self._work, self._buffers = None, []
        return received
