"""The data that replay's messages deliver."""

import torch
from torch import Tensor

NOISE_BYTES = 4 * 2**20  # stays in an H100's L2 cache, so a fill costs its writes alone
_WORD_BYTES = 8


class Noise:
    """Standard normal bf16 values, whose bits are of ordinary size as fp16 or fp32 too.

    Messages in 8 bits need other bytes, or they would hold NaN and absurd scales. A buffer's dtype says which.
    Attention draws less power on zeros, and so runs faster than on real data.
    """

    def __init__(self, device: torch.device) -> None:
        generator = torch.Generator(device).manual_seed(1)
        values = torch.randn(NOISE_BYTES // 2, dtype=torch.bfloat16, device=device, generator=generator)
        self._pool = values.view(torch.uint8)
        bare = (100 * torch.randn(NOISE_BYTES, device=device, generator=generator)).clamp(-448, 448)
        scaled = torch.randint(256, (NOISE_BYTES // 4, 4), device=device, generator=generator)
        scaled[:, 2] &= 0x7F  # with the next line, any word is an fp32 scale near 0.01
        scaled[:, 3] = 0x3C
        scaled -= (scaled & 0x7F == 0x7F).long()  # FP8's NaN
        self._pools_in_8_bits = {
            torch.float8_e4m3fn: bare.to(torch.float8_e4m3fn).view(torch.uint8),
            torch.uint8: scaled.flatten().to(torch.uint8),
        }

    def pool_for(self, buffer: Tensor) -> Tensor:
        return self._pools_in_8_bits.get(buffer.dtype, self._pool)

    def fill(self, buffer: Tensor) -> None:
        if buffer.numel() == 0:
            return
        pool = self.pool_for(buffer)
        target = buffer.detach().view(-1).view(torch.uint8)
        whole = target.numel() // NOISE_BYTES * NOISE_BYTES
        if whole:
            # The broadcast copy is not vectorised, so give it wide elements where alignment allows.
            source = pool if target.storage_offset() % _WORD_BYTES else pool.view(torch.int64)
            target[:whole].view(source.dtype).view(-1, source.numel()).copy_(source)
            target = target[whole:]
        if rest := target.numel():
            target.copy_(pool[:rest])
