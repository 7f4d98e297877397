"""ring-flash-attention's functions on several ranks, against float64. `test_ring_flash_attn.py` launches this."""

from itertools import accumulate, pairwise

import pytest
import torch
import torch.distributed as dist

from sp_attn import RankMismatchError
from sp_attn.bench.world import init_world
from sp_attn.integrations import ring_flash_attn as ours
from tests import oracle
from tests.distributed.harness import RANK, SIZE

DOCUMENTS = list(accumulate((2 * SIZE * pairs for pairs in (1, 4, 0, 2)), initial=0))
LENGTH = DOCUMENTS[-1]
# Documents that end on a rank's edge, inside a rank, at once, and several ranks later.
UNEVEN_DOCUMENTS = [0, 3, LENGTH // SIZE, LENGTH // SIZE, LENGTH // SIZE + 1, LENGTH]
TOKENS = torch.arange(LENGTH)


@pytest.fixture(scope="module", autouse=True)
def world():
    init_world(timeout_s=60)
    yield
    dist.barrier()
    dist.destroy_process_group()


def chunk(tokens):
    return tokens.tensor_split(SIZE)[RANK]


def zigzag(tokens):
    chunks = tokens.tensor_split(2 * SIZE)
    return torch.cat([chunks[RANK], chunks[-1 - RANK]])


def of_each_document(cut):
    return torch.cat([cut(TOKENS[start:stop]) for start, stop in pairwise(DOCUMENTS)])


def parts_of_documents(causal):
    return torch.tensor(DOCUMENTS, dtype=torch.int32) // SIZE, 8


def prepared(causal, documents=UNEVEN_DOCUMENTS):
    *lengths, keys = ours.llama3_flash_attn_prepare_cu_seqlens(torch.tensor(documents), causal, RANK, SIZE)
    return *lengths, 1, keys


# This rank's tokens, the documents, and the arguments that describe them.
FAMILIES = {
    "ring_flash_attn": (chunk(TOKENS), None, lambda causal: ()),
    "zigzag_ring_flash_attn": (zigzag(TOKENS), None, lambda causal: ()),
    "stripe_flash_attn": (TOKENS[RANK::SIZE], None, lambda causal: ()),
    "ring_flash_attn_varlen": (of_each_document(chunk), DOCUMENTS, parts_of_documents),
    "zigzag_ring_flash_attn_varlen": (of_each_document(zigzag), DOCUMENTS, parts_of_documents),
    "llama3_flash_attn_varlen": (chunk(TOKENS), UNEVEN_DOCUMENTS, prepared),
}
PACKINGS = {
    "func": lambda q, k, v: (q, k, v),
    "kvpacked_func": lambda q, k, v: (q, torch.stack([k, v], -3)),
    "qkvpacked_func": lambda q, k, v: (torch.stack([q, k, v], -3),),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize(("causal", "window"), [(True, (-1, -1)), (False, (-1, -1)), (False, (5, 2))])
def test_output_lse_and_gradients(family, packing, causal, window):
    held, documents, describe = FAMILIES[family]
    batch, kv_heads = 1 if documents else 2, 4 if packing == "qkvpacked_func" else 2
    torch.manual_seed(0)
    *whole, dout = (torch.randn(batch, LENGTH, heads, 16, dtype=torch.float64) for heads in (4, kv_heads, kv_heads, 4))
    visible = oracle.visibility(LENGTH, LENGTH, causal, window, documents)
    exact, exact_lse = oracle.plain_attention(*(x.requires_grad_() for x in whole), visible, scale=0.3)
    exact_gradients = torch.autograd.grad(exact, whole, dout)

    def local(x):
        return (x[0, held] if documents else x[:, held]).detach().float()

    qkv = [local(x).requires_grad_() for x in whole]
    function = getattr(ours, f"{family}_{packing}")
    out, lse, probabilities = function(
        *PACKINGS[packing](*qkv), *describe(causal), 0.0, 0.3, causal, window, return_attn_probs=True
    )
    got = [out, lse.mT, *torch.autograd.grad(out, qkv, local(dout))]
    assert probabilities is None
    torch.testing.assert_close(got, [local(x) for x in (exact, exact_lse.mT, *exact_gradients)], rtol=0, atol=1e-5)


@pytest.mark.parametrize("family", ["ring_flash_attn", "zigzag_ring_flash_attn", "stripe_flash_attn"])
def test_keys_of_another_length_after_a_call_in_inference_mode_and_compiled(family):
    cut = {"ring": chunk, "zigzag": zigzag, "stripe": lambda tokens: tokens[RANK::SIZE]}[family.split("_")[0]]
    queries, keys = cut(torch.arange(2 * SIZE)), cut(torch.arange(6 * SIZE))
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, length * SIZE, 2, 8) for length in (2, 6, 6))
    exact, _ = oracle.plain_attention(q, k, v, oracle.visibility(2 * SIZE, 6 * SIZE, causal=True))
    function = getattr(ours, f"{family}_func")
    with torch.inference_mode():
        function(q[:, queries], k[:, keys], v[:, keys], causal=True)
    compiled = torch.compile(function, backend="eager")
    out = compiled(q[:, queries].requires_grad_(), k[:, keys], v[:, keys], causal=True)
    out.sum().backward()
    torch.testing.assert_close(out, exact[:, queries], rtol=0, atol=1e-5)


def ones(tokens=LENGTH // SIZE, batch=()):
    return torch.ones(*batch, tokens, 3, 2, 8)


def varlen(boundaries, longest=LENGTH):
    return ours.zigzag_ring_flash_attn_varlen_qkvpacked_func(ones(8), torch.tensor(boundaries), longest)


def llama3(arguments, causal=True):
    return ours.llama3_flash_attn_varlen_qkvpacked_func(ones(), *arguments, causal=causal)


# What all ranks but the last do, what the last does, and its error.
MISTAKES = {
    "q's shape": (lambda odd: ours.stripe_flash_attn_qkvpacked_func(ones(4 + odd, [1])), RankMismatchError),
    "needs a gradient": (
        lambda odd: ours.stripe_flash_attn_qkvpacked_func(ones(4, [1]).requires_grad_(odd)),
        RankMismatchError,
    ),
    "qkv must be a tensor": (
        lambda odd: ours.stripe_flash_attn_qkvpacked_func(ones(4, [] if odd else [1])),
        ValueError,
    ),
    "layout: ": (lambda odd: ours.ring_flash_attn_qkvpacked_func(ones(4 + odd, [1])), RankMismatchError),
    "two equal chunks": (lambda odd: varlen([0, 4 - odd, 8]), ValueError),
    "layout|cu_seqlens": (lambda odd: varlen([0, 4 + 2 * odd, 8]), RankMismatchError),
    "divide the whole": (lambda odd: varlen([0, 8 * SIZE if odd else 8]), ValueError),
    "below the longest": (lambda odd: varlen([0, 8], 8 - odd), ValueError),
    "do not describe": (lambda odd: llama3(prepared(True, [0, 1, LENGTH] if odd else [0, LENGTH])), ValueError),
    "heads_k_stride=3": (lambda odd: llama3((*prepared(True)[:4], 3 if odd else 2, prepared(True)[5])), ValueError),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_one_ranks_mistake_is_raised_on_all(message):
    attempt, error = MISTAKES[message]
    odd_one = RANK == SIZE - 1
    with pytest.raises(error if odd_one else RankMismatchError, match=message):
        attempt(odd_one)
    assert attempt(False).allclose(torch.tensor(1.0))


def test_boundaries_prepared_for_a_causal_call_do_not_serve_another():
    with pytest.raises((ValueError, RankMismatchError), match="causal=False"):
        llama3(prepared(True), causal=False)
