"""The checksums by which ranks compare their inputs."""

import pytest
import torch

from sp_attn.bench.instruments import peak_bytes
from sp_attn.integrations.step_check import checksum

EMBEDS = torch.randn(2, 8192, 256, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("x", [EMBEDS, EMBEDS.transpose(1, 2)], ids=["contiguous", "transposed"])
def test_memory_does_not_grow_with_the_tensor(x):
    assert peak_bytes(lambda: checksum(x), x.device) <= x.nbytes / 8


def test_only_values_and_their_order_count():
    x = EMBEDS[:, :512]
    expected = checksum(x)
    assert checksum(x.transpose(1, 2).contiguous().transpose(1, 2)) == checksum(x.flatten()) == expected
    changed = x.clone()
    changed[1, -1, -1] += 1
    assert expected not in (checksum(changed), checksum(x.flip(0)), checksum(x.roll(128, 1)))
