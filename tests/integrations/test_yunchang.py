"""The yunchang layers in one process: names, signatures, kernels and refusals. The rest runs on 4 ranks."""

import inspect
from unittest import mock

import pytest
import torch

from sp_attn import SPAttention, UnsupportedError
from sp_attn.comm.group import GroupRef
from sp_attn.integrations import yunchang as ours
from sp_attn.integrations.ring_flash_attn import calls
from sp_attn.integrations.yunchang import AttnType, ranks
from tests.launching import ON_CPU, pytest_on, python

X = torch.ones(1, 4, 2, 8)


@pytest.fixture
def theirs():
    return pytest.importorskip("yunchang")


@pytest.fixture(autouse=True)
def one_rank(monkeypatch):
    monkeypatch.setattr(ranks, "_grid", None)
    ours.set_seq_parallel_pg(1, 1, 0, 1)


def test_on_four_ranks(theirs):
    pytest_on(4, "tests/integrations/yunchang_ranks.py", timeout=300, env=ON_CPU)


def test_yunchang_itself_is_not_imported():
    script = "import sys, sp_attn.integrations.yunchang; print('yunchang' in sys.modules)"
    assert python("-c", script, timeout=120).stdout == "False\n"


def test_names_and_signatures_are_yunchangs(theirs):
    ring_functions = [name for name in vars(theirs) if name.endswith("_func") and "npu" not in name]
    assert len(ring_functions) == 18

    def signatures(library):
        classes = library.LongContextAttention, library.LongContextAttentionQKVPacked, library.UlyssesAttention
        classes += (library.AsyncLongContextAttention,)
        functions = library.set_seq_parallel_pg, *classes, *(layer.forward for layer in classes)
        functions += tuple(getattr(library, name) for name in ring_functions)
        return [
            [(p.name, p.kind, repr(p.default)) for p in inspect.signature(f).parameters.values()] for f in functions
        ]

    assert signatures(ours) == signatures(theirs)
    assert set(map(repr, AttnType)) == set(map(repr, theirs.kernels.AttnType))
    assert {name for name, value in vars(theirs).items() if name[0] != "_" and not inspect.ismodule(value)} <= set(
        ours.__all__
    )
    for table in ("EXTRACT_FUNC_DICT", "RING_IMPL_DICT", "RING_IMPL_QKVPACKED_DICT"):
        their_table = getattr(theirs, table, None) or getattr(theirs.hybrid.utils, table)
        assert {kind: f.__name__ for kind, f in getattr(ours, table).items()} == {
            kind: f.__name__ for kind, f in their_table.items()
        }


@pytest.mark.parametrize(("ulysses", "ring", "length"), [(3, 2, 12), (3, 2, 36), (2, 3, 6), (4, 2, 16), (3, 1, 9)])
@pytest.mark.parametrize("low", [True, False])
def test_zigzag_and_stripes_on_other_grids_are_yunchangs(theirs, ulysses, ring, length, low):
    """Its own set-up and extract functions, on groups that are plain lists of ranks."""
    size = ulysses * ring
    grid = ranks.Grid(GroupRef(None), ulysses, ring, low, tuple(range(size)))
    for rank in range(size):
        with (
            mock.patch.multiple(
                "torch.distributed",
                new_group=list,
                get_rank=lambda group, rank=rank: group.index(rank),
                get_world_size=lambda group: len(group),
            ),
            mock.patch.dict(vars(theirs.globals.PROCESS_GROUP)),
        ):
            theirs.set_seq_parallel_pg(ulysses, ring, rank, size, low)
            expected = theirs.zigzag_extract_local(torch.arange(length)[None], rank, size, ring, ulysses)
            stripes = theirs.stripe_extract_local(torch.arange(length)[None], rank, size, ring, ulysses)
        assert torch.equal(ours.stripe_extract_local(torch.arange(length)[None], rank, size, ring, ulysses), stripes)
        assert [token for run in grid.zigzag_ranges(length, rank) for token in range(*run)] == expected[0].tolist()


def test_basic_shards_are_detached_copies_and_zigzag_shards_pass_gradients():
    whole = X.clone().requires_grad_()
    basic = ours.EXTRACT_FUNC_DICT["basic"](whole, 1, 2, dim=2)
    assert basic.shape == (1, 4, 1, 8) and not basic.requires_grad
    basic.zero_()
    assert whole.all()
    assert ours.EXTRACT_FUNC_DICT["zigzag"](whole, 0, 1, 1, 1).requires_grad


@pytest.mark.parametrize(
    ("options", "backend"),
    [
        ({}, "auto"),
        ({"attn_type": AttnType.TORCH_MATH}, "reference"),
        ({"ring_impl_type": "basic_pytorch"}, "torch"),
        ({"ring_impl_type": "basic_pytorch", "attn_type": AttnType.TORCH_MATH}, "reference"),
    ],
)
def test_the_kernel_and_determinism_reach_the_attention(options, backend):
    calls._attention_on.cache_clear()
    with mock.patch.object(calls, "SPAttention", wraps=SPAttention) as built:
        ours.LongContextAttention(**options)(X, X, X, deterministic=True)
    assert built.call_args.kwargs.items() >= {("backend", backend), ("deterministic", True)}


def call(*arguments, **options):
    return ours.UlyssesAttention()(X, X, X, *arguments, **options)


REFUSALS = {
    "dropout_p": (ValueError, lambda: call(dropout_p=1.5)),
    "alibi_slopes": (UnsupportedError, lambda: call(alibi_slopes=torch.ones(2))),
    "return_attn_probs must be": (TypeError, lambda: call(return_attn_probs="yes")),
    "after return_attn_probs": (TypeError, lambda: call(0.0, None, False, (-1, -1), 0.0, None, False, False, 1)),
    "query must be a tensor": (ValueError, lambda: ours.UlyssesAttention()(X[0], X, X)),
    "qkv must be a tensor": (ValueError, lambda: ours.LongContextAttentionQKVPacked()(X)),
    "backend='fa3' cannot": (UnsupportedError, lambda: ours.UlyssesAttention(attn_type=AttnType.FA3)(X, X, X)),
    "no kernel for AttnType.SAGE_FP8": (UnsupportedError, lambda: ours.UlyssesAttention(attn_type=AttnType.SAGE_FP8)),
    "must be an AttnType": (TypeError, lambda: ours.UlyssesAttention(attn_type="fa")),
    "different kernels": (ValueError, lambda: ours.LongContextAttention(2, 1, "basic_npu", attn_type=AttnType.FA3)),
    "scatter_idx=2": (UnsupportedError, lambda: ours.LongContextAttention(1, 2)),
    "scatter_idx=3": (UnsupportedError, lambda: ours.LongContextAttentionQKVPacked(2, 1)),
    "gather_idx=1": (UnsupportedError, lambda: ours.UlyssesAttention(gather_idx=0)),
    "attn_processor": (UnsupportedError, lambda: ours.LongContextAttention(attn_processor=torch.nn.Identity())),
    "unknown ring_impl_type": (ValueError, lambda: ours.LongContextAttention(ring_impl_type="ring")),
    "attn_type=AttnType.NPU": (UnsupportedError, lambda: ours.ring_npu_flash_attn_func(None, X, X, X)),
    "sparse SageAttention": (UnsupportedError, lambda: ours.ring_flash_attn_func(X, X, X, attn_processor=X)),
    "backend='flashinfer' cannot": (UnsupportedError, lambda: ours.ring_flashinfer_attn_func(X, X, X)),
    "no attribute": (AttributeError, lambda: ours.no_such_name),
    "must divide world_size": (ValueError, lambda: ours.set_seq_parallel_pg(2, 1, 0, 1)),
    "default process group's": (ValueError, lambda: ours.set_seq_parallel_pg(2, 1, 0, 2)),
    "do not divide 4 tokens": (ValueError, lambda: ours.basic_extract_local(X, 0, 3)),
    "below world_size": (ValueError, lambda: ours.basic_extract_local(X, 2, 2)),
    "must be rd x ud": (ValueError, lambda: ours.basic_extract_local(X, 0, 4, rd=2, ud=1)),
    "must pass rank=0": (ValueError, lambda: ours.zigzag_extract_local(X, 0, 2, rd=2, ud=1)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_is_not_offered_is_refused(message):
    error, attempt = REFUSALS[message]
    with pytest.raises(error, match=message):
        attempt()


def test_a_layer_needs_the_set_up(monkeypatch):
    monkeypatch.setattr(ranks, "_grid", None)
    with pytest.raises(RuntimeError, match="call set_seq_parallel_pg"):
        ours.LongContextAttention()
