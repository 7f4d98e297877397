"""What can be known of the Hopper kernels without a GPU. test_attention_kernels.py has their results."""

import re

import pytest
import torch

from sp_attn.kernels.hopper.backward_jobs import Division, divide_backward
from sp_attn.plan.geometry.blocks import CAUSAL, Block
from sp_attn.plan.rounding import Rounding

pytest.importorskip("cuda.bindings.nvrtc")
from sp_attn.kernels.hopper.variants import backward_variant, compiled, forward_variant

BF16, FP16 = torch.bfloat16, torch.float16
VARIANTS = {
    **{f"forward, dim {dim}": forward_variant(BF16, dim, dim, 0.1) for dim in (8, 64, 128, 136, 256)},
    "forward, dims 192 and 128": forward_variant(BF16, 192, 128, 0.1),
    "forward, fp16, negative scale": forward_variant(FP16, 80, 80, -0.1),
    "int8": forward_variant(BF16, 128, 128, 0.1, Rounding("int8", None, 128, 128)),
    "fp8": forward_variant(FP16, 40, 40, 0.1, Rounding("fp8", None, 40, 40)),
    **{f"backward, dim {dim}": backward_variant(BF16, dim, dim) for dim in (64, 128)},
    "backward, fp16": backward_variant(FP16, 72, 72),
}


@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_it_compiles_with_its_products_in_the_background(variant):
    log = compiled(variant).log
    # The assembler's notes C7500 and up say that it waits for each matrix instruction, or ignores `setmaxnreg`.
    assert not re.search(r"C75\d\d", log), log
    # With fewer at the start, the consumers would wait for ever for the producer's.
    assert f"Used {65536 // variant.threads // 8 * 8} registers" in log


@pytest.mark.parametrize(
    ("block", "sequences", "group", "expected"),
    [
        pytest.param(Block(0, 16384, 0, 16384), 8, 4, Division(4, 1), id="equal walks take a whole group"),
        pytest.param(Block(0, 16384, 0, 16384, 4095, 0), 8, 4, Division(4, 1), id="so does a window"),
        pytest.param(Block(0, 16384, 0, 16384, *CAUSAL), 8, 4, Division(1, 1), id="unequal ones take a head"),
        pytest.param(Block(0, 32768, 0, 32768, *CAUSAL), 1, 1, Division(1, 1), id="one long head needs no sums"),
    ],
)
def test_the_backward_is_divided_by_its_shape(block, sequences, group, expected):
    assert divide_backward((block,), sequences, group, 128, 64, 132) == expected


def test_many_rows_on_few_keys_fill_most_of_the_gpu():
    key_tiles, processors = 13, 132
    division = divide_backward((Block(0, 37440, 0, 128 * key_tiles),), 1, 1, 128, 64, processors)
    assert 0.75 * processors < key_tiles * division.parts <= processors
