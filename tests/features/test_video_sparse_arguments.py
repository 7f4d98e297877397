"""The settings and the refusals of Video Sparse Attention."""

import ast
import dataclasses
import subprocess
import sys

import numpy as np
import pytest
import torch

from sp_attn import ShardedKVCache, SkipSoftmax, SPAttention, UnsupportedError
from sp_attn.backends.base import Feature
from sp_attn.backends.select import Needs, select
from sp_attn.features.video_sparse import VideoSparse, video_sparse_attn
from sp_attn.features.video_sparse.raster import RasterKernel

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
GRID = (21, 30, 52)


@pytest.mark.parametrize("choice", [{"topk": np.int64(3)}, {"sparsity": np.float32(0.5)}, {"sparsity": 0}])
def test_settings_are_plain_values(choice):
    sparse = VideoSparse(torch.tensor(GRID), [4, 4, 4], **choice)
    again = VideoSparse(*ast.literal_eval(repr(dataclasses.astuple(sparse))))
    assert again == sparse and hash(again) == hash(sparse)
    assert (sparse.tokens, sparse.tiles) == (32760, 624)


@pytest.mark.parametrize(("sparsity", "kept"), [(0, 168), (0.5, 84), (0.9, 17), (1, 1)])
def test_a_sparsity_rounds_the_kept_tiles_up(sparsity, kept):
    assert VideoSparse(GRID, sparsity=sparsity).kept_tiles == kept


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *[({"grid": grid, "topk": 1}, "grid must") for grid in ((4, 4), (4, 0, 4), (4, 4.5, 4), 64)],
        *[({"tile": tile, "topk": 1}, "tile must") for tile in ((8, 8, 4), 4, (4, 4))],
        *[({"topk": topk}, "topk must") for topk in (0, -1, 169, 2.0, True, "3")],
        *[({"sparsity": share}, "sparsity must") for share in (-0.1, 1.5, float("nan"), True, "0.5")],
        ({}, "exactly one of topk and sparsity"),
        ({"topk": 1, "sparsity": 0.5}, "exactly one of topk and sparsity"),
    ],
    ids=str,
)
def test_bad_settings(arguments, message):
    with pytest.raises(ValueError, match=message):
        VideoSparse(**{"grid": GRID, **arguments})


def call(**changes):
    q, k = torch.ones(1, 2, 64, 8), torch.ones(1, 2, 128, 8)
    sizes = {"variable_block_sizes": torch.tensor([64, 3]), "q_variable_block_sizes": torch.tensor([64])}
    return video_sparse_attn(**{"q": q, "k": k, "v": k, "topk": 1, **sizes, **changes})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"block_size": 64}, r"block_size must .* got the tile \(64, 64, 64\)"),
        ({"block_size": (8, 8)}, "block_size must"),
        ({"block_size": (4, 8, 8)}, "q has 64 slots"),
        ({"topk": 0}, "topk must be 1 or more"),
        ({"topk": 1.5}, "topk must be an integer"),
        ({"q": torch.ones(2, 64, 8)}, r"q must be \[batch, heads"),
        ({"q": torch.ones(1, 2, 0, 8)}, "not empty"),
        ({"q": torch.ones(1, 4, 64, 8)}, "heads and dim of q"),
        ({"q": torch.ones(1, 2, 64, 8, dtype=torch.int32)}, "floating-point"),
        ({"v": torch.ones(1, 2, 64, 8)}, "k and v must have one shape"),
        ({"v": torch.ones(1, 2, 128, 8).half()}, "v is torch.float16"),
        ({"compress_attn_weight": torch.ones(1, 2, 64, 1)}, "compress_attn_weight must have the shape"),
        ({"variable_block_sizes": torch.tensor([64])}, "each of the 2 tiles of k"),
        ({"variable_block_sizes": torch.tensor([64.0, 3.0])}, "integers"),
        ({"variable_block_sizes": torch.tensor([64, 0], device=DEVICE)}, "from 1 to 64"),
        ({"q_variable_block_sizes": torch.tensor([65], device=DEVICE)}, "q_variable_block_sizes must be from 1 to 64"),
    ],
)
def test_bad_calls(changes, message):
    with pytest.raises(ValueError, match=message):
        call(**changes)


@pytest.mark.parametrize("name", ["k", "variable_block_sizes", "compress_attn_weight"])
def test_a_list_is_not_a_tensor(name):
    with pytest.raises(TypeError, match=f"{name} must be a tensor"):
        call(**{name: [64, 3]})


def test_a_second_derivative_is_refused():
    q = torch.randn(1, 2, 64, 8, requires_grad=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        torch.autograd.grad(call(q=q).square().sum(), q, create_graph=True)[0].sum().backward()


def test_a_grid_that_does_not_match_the_tokens():
    x = torch.ones(1, 60, 1, 8)
    with pytest.raises(ValueError, match="holds 64 tokens, but there are 60"):
        RasterKernel(VideoSparse((4, 4, 4), topk=1), 1.0, x.device, False).forward(x, x, x, None)


@pytest.mark.parametrize(("dtype", "dim"), [(torch.float32, 64), (torch.float16, 96)], ids=str)
def test_the_kernels_refuse_what_they_do_not_serve(dtype, dim):
    pytest.importorskip("triton")
    x = torch.ones(1, 64, 1, dim, dtype=dtype, device=DEVICE)
    with pytest.raises(UnsupportedError, match=f"got {dtype} and {dim}"):
        RasterKernel(VideoSparse((4, 4, 4), topk=1), 1.0, DEVICE, True).forward(x, x, x, None)


X, SPARSE = torch.ones(1, 64, 2, 8), VideoSparse((4, 4, 4), topk=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[({"strategy": name}, "ring sequence parallelism") for name in ("ring", "gather")],
        ({"strategy": "hybrid", "ulysses_degree": 1}, "ring sequence parallelism"),
        ({"causal": True}, "does not support causal"),
        ({"window_size": (3, 3)}, "does not support window_size"),
        ({"softcap": 5.0}, "does not support softcap"),
        ({"skip_softmax": SkipSoftmax(0.1)}, "does not support skip_softmax"),
    ],
)
def test_options_that_are_refused_at_construction(options, message):
    with pytest.raises(UnsupportedError, match=message):
        SPAttention(sparse=SPARSE, **options)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"key_mask": torch.ones(1, 64, dtype=torch.bool)}, UnsupportedError, "does not support key_mask"),
        ({"cu_seqlens": [0, 64]}, UnsupportedError, "does not support cu_seqlens"),
        ({"sinks": torch.ones(2)}, UnsupportedError, "does not support sinks"),
        ({"return_lse": True}, UnsupportedError, "does not support return_lse"),
        ({"cache": ShardedKVCache()}, UnsupportedError, "does not support cache"),
        ({"v": X[..., :4]}, UnsupportedError, "value head dim"),
        ({"gate": X[:, :, :1]}, ValueError, "gate must be like q"),
        (dict.fromkeys("qkv", X[:, :60]), ValueError, "of 64 tokens, but the whole sequence has 60"),
    ],
)
def test_calls_that_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        SPAttention(sparse=SPARSE)(**{"q": X, "k": X, "v": X, **arguments})


def test_a_module_needs_a_grid():
    with pytest.raises(ValueError, match="has no grid"):
        SPAttention(sparse=VideoSparse(None, topk=1))(X, X, X)


@pytest.mark.parametrize(
    ("dtype", "dim", "message"), [(torch.float32, 64, "support dtype"), (torch.float16, 96, "96 for sparse")]
)
def test_a_gpu_refuses_before_any_exchange_what_its_kernels_do_not_serve(dtype, dim, message):
    with pytest.raises(UnsupportedError, match=rf"triton \(Triton\): .*{message}"):
        select("auto", Needs("cuda", 90, dtype, dim, dim, Feature.VIDEO_SPARSE))


def test_importing_does_not_import_triton():
    code = "import sys, sp_attn.features.video_sparse.raster; sys.exit('triton' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
