"""The data that replay's messages deliver."""

import torch
from torch import Tensor

NOISE_BYTES = 4 * 2**20  # stays in an H100's L2 cache, so a fill costs its writes alone
_WORD_BYTES = 8


class Noise:
    """Standard normal bf16 values, whose bits are of ordinary size as fp16 or fp32 too.

    Attention draws less power on zeros, and so runs faster than on real data.
    """

    def __init__(self, device: torch.device) -> None:
        generator = torch.Generator(device).manual_seed(1)
        values = torch.randn(NOISE_BYTES // 2, dtype=torch.bfloat16, device=device, generator=generator)
        self.pool = values.view(torch.uint8)
        self._words = values.view(torch.int64)

    def fill(self, buffer: Tensor) -> None:
        if buffer.numel() == 0:
            return
        target = buffer.detach().view(-1).view(torch.uint8)
        whole = target.numel() // NOISE_BYTES * NOISE_BYTES
        if whole:
            # The broadcast copy is not vectorised, so give it wide elements where alignment allows.
            source = self.pool if target.storage_offset() % _WORD_BYTES else self._words
            target[:whole].view(source.dtype).view(-1, source.numel()).copy_(source)
            target = target[whole:]
        if rest := target.numel():
            target.copy_(self.pool[:rest])
