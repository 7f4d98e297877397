"""ring-flash-attention's names in one process. The rest runs on 3 ranks."""

import pytest
import torch

from sp_attn import UnsupportedError
from sp_attn.integrations import ring_flash_attn as ours
from tests.launching import ON_CPU, pytest_on


def test_on_three_ranks():
    pytest_on(3, "tests/integrations/ring_flash_attn_ranks.py", timeout=300, env=ON_CPU)


@pytest.mark.parametrize(
    ("causal", "rank", "expected"),
    [
        (True, 0, ([0, 3, 4], [0, 3, 4], 3, 3, slice(0, 4))),
        (False, 0, ([0, 3, 4], [0, 3, 10], 3, 7, slice(0, 10))),
        (True, 1, ([0, 4], [0, 5], 4, 5, slice(3, 8))),
        (False, 2, ([0, 2, 4], [0, 7, 9], 2, 7, slice(3, 12))),
    ],
)
def test_a_ranks_view_of_documents_of_3_and_7_and_2_tokens(causal, rank, expected):
    whole = torch.tensor([0, 3, 10, 12], dtype=torch.int32)
    queries, keys, *rest = ours.llama3_flash_attn_prepare_cu_seqlens(whole, causal, rank, 3)
    assert (queries.tolist(), keys.tolist(), *rest) == expected
    assert queries.dtype == keys.dtype == torch.int32


def test_stripes_without_a_process_group():
    q, k, v = torch.randn(3, 1, 5, 2, 8)
    expected = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True)
    torch.testing.assert_close(ours.stripe_flash_attn_func(q, k, v, causal=True), expected.transpose(1, 2))


X = torch.ones(1, 4, 2, 8)
REFUSALS = {
    "parallelize": (UnsupportedError, lambda: ours.substitute_hf_flash_attn),
    "no attribute": (AttributeError, lambda: ours.no_such_name),
    "alibi_slopes": (UnsupportedError, lambda: ours.ring_flash_attn_func(X, X, X, alibi_slopes=torch.ones(2))),
    "unexpected keyword argument 'softcap'": (TypeError, lambda: ours.ring_flash_attn_func(X, X, X, softcap=1.0)),
    r"kv must be a tensor \[batch, tokens, 2,": (ValueError, lambda: ours.ring_flash_attn_kvpacked_func(X, X)),
    "equal shards": (ValueError, lambda: ours.llama3_flash_attn_prepare_cu_seqlens(torch.tensor([0, 5]), True, 0, 2)),
    "below world_size": (
        ValueError,
        lambda: ours.llama3_flash_attn_prepare_cu_seqlens(torch.tensor([0, 4]), True, 2, 2),
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_is_not_offered_is_refused(message):
    error, attempt = REFUSALS[message]
    with pytest.raises(error, match=message):
        attempt()
