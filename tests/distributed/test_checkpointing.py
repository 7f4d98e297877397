"""Selective activation checkpointing, and what may and may not be edited between a forward and its backward."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from sp_attn import Layout, RankMismatchError, SPAttention
from tests.distributed.harness import (
    RANK,
    SIZE,
    Case,
    assert_values,
    counted_bytes,
    counting_inputs,
    every_strategy,
    needs_ranks,
)
from tests.distributed.wrapping import LENGTH, check_wrapped

pytestmark = needs_ranks(2, 4)
aten = torch.ops.aten
# What trainers' policies save, as TorchTitan's does.
USUAL_OPERATORS = [
    aten.mm.default,
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._flash_attention_forward.default,
]


def saving(operators, block):
    contexts = partial(create_selective_checkpoint_contexts, operators)
    return partial(checkpoint, block, use_reentrant=False, context_fn=contexts)


@every_strategy
@pytest.mark.parametrize("backend", ["auto", "cudnn"] if torch.cuda.is_available() else ["auto"])
def test_a_policy_that_saves_pytorchs_attention_operators_changes_nothing(device, strategy, backend):
    case = Case(Layout.zigzag(LENGTH), {"causal": True, "backend": backend, **strategy})
    check_wrapped(case, device, partial(saving, USUAL_OPERATORS))


@every_strategy
def test_a_policy_that_names_our_operator_skips_its_recompute(device, strategy):
    def sent(wrap):
        with counted_bytes() as moved:
            check_wrapped(Case(Layout.zigzag(LENGTH), {"causal": True, **strategy}, sinks=True), device, wrap)
        return moved["sent"]

    plain = sent(lambda block: block)
    assert sent(partial(saving, [torch.ops.sp_attn.forward.default])) == plain
    assert sent(partial(saving, [])) > plain


def test_editing_a_saved_output_inside_a_checkpoint_is_an_error_on_every_rank(device):
    attention, layout = SPAttention(strategy="ulysses"), Layout.contiguous(2 * SIZE)
    q, k, v = (layout.shard(x).requires_grad_() for x in counting_inputs(2 * SIZE, device))
    block = saving([torch.ops.sp_attn.forward.default], lambda: attention(q, k, v, layout).mul_(2).square())
    with pytest.raises(RuntimeError, match="mutated"):
        block().sum().backward()


def outcomes(step):
    """What `step` came to on each rank."""
    try:
        step()
        outcome = "finished"
    except RuntimeError as error:
        outcome = "refused" if "inplace" in str(error) else f"failed: {error}"
    everyone = [None] * SIZE
    dist.all_gather_object(everyone, outcome)
    return everyone


LAYOUTS = {
    "zigzag": lambda: Layout.zigzag(4 * SIZE),
    "contiguous": lambda: Layout.contiguous(4 * SIZE),
    "an_empty_rank": lambda: Layout.from_lengths([0] + [4] * (SIZE - 1)),
    "a_rank_of_one_token": lambda: Layout.from_lengths([1] + [4] * (SIZE - 1)),
    "joint": lambda: Layout.concat(Layout.replicated(1), Layout.contiguous(4 * SIZE)),
}


@needs_ranks(2)
@every_strategy
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("edited", ["out", "lse", "q", "v", "key_mask"])
def test_an_edit_before_the_backward_has_one_outcome_on_all_ranks(device, strategy, layout, edited):
    """Even without the check. Where it is allowed, it must not change the gradients."""
    attention, layout = SPAttention(causal=True, check=False, **strategy), LAYOUTS[layout]()
    leaves = [x.requires_grad_() for x in counting_inputs(layout.seq_len, device)]

    def value_gradient(edit):
        q, k, v = map(layout.shard, leaves)
        if RANK == 0:  # kernels cannot read it in place, so this rank works on a copy
            q = q.transpose(2, 3).contiguous().transpose(2, 3)
        key_mask = torch.ones(1, k.shape[1], dtype=torch.bool, device=device) if edited == "key_mask" else None
        out, lse = attention(q, k, v, layout, key_mask=key_mask, return_lse=True)
        loss = out.sum()
        if edit:
            with torch.no_grad():
                {"out": out, "lse": lse, "q": q, "v": v, "key_mask": key_mask}[edited].zero_()
        return torch.autograd.grad(loss, leaves[2])

    expected = value_gradient(edit=False)
    found = outcomes(lambda: torch.testing.assert_close(value_gradient(edit=True), expected))
    assert found in (["finished"] * SIZE, ["refused"] * SIZE)


@every_strategy
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_output_may_be_edited_under_autograd_on_all_ranks_or_on_none(device, strategy, layout):
    attention, layout = SPAttention(causal=True, check=False, **strategy), LAYOUTS[layout]()
    q, k, v = (layout.shard(x).requires_grad_() for x in counting_inputs(layout.seq_len, device))
    found = outcomes(lambda: attention(q, k, v, layout).mul_(2).sum().backward())
    assert found in (["finished"] * SIZE, ["refused"] * SIZE)


def test_an_edit_on_one_rank_alone_is_told_to_the_others(device):
    attention, layout = SPAttention(strategy="ring"), Layout.contiguous(2 * SIZE)
    q, k, v = (layout.shard(x.requires_grad_()) for x in counting_inputs(2 * SIZE, device))
    out = attention(q, k, v, layout)
    if RANK == 0:
        k.mul_(2)
    with pytest.raises(RankMismatchError if RANK else RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
    assert_values(attention(q, k, v, layout).detach(), SIZE - 0.5)


@pytest.mark.parametrize("name", ["q", "k", "v", "key_mask", "sinks"])
@pytest.mark.parametrize("kind", ["sparse", "nested"])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_tensor_that_is_not_dense_on_one_rank_is_an_error_on_all(device, name, kind):
    attention, layout = SPAttention(timeout=60), Layout.contiguous(2 * SIZE)
    arguments = dict(zip("qkv", counting_inputs(2, device), strict=True), layout=layout)
    arguments.update(key_mask=torch.ones(1, 2, dtype=torch.bool, device=device))
    arguments.update(sinks=torch.full((4,), -torch.inf, device=device))
    assert_values(attention(**arguments), 0.5)
    x = arguments[name]
    odd = x.to_sparse() if kind == "sparse" else torch.nested.nested_tensor([x])
    with pytest.raises(RankMismatchError if RANK else ValueError, match=f"{name} (must be a dense|is a nested) tensor"):
        attention(**arguments | ({} if RANK else {name: odd}))
    assert_values(attention(**arguments), 0.5)


def test_a_recomputed_call_that_one_rank_refuses_leaves_the_ranks_in_step(device):
    attention, layout = SPAttention(strategy="ring", timeout=60), Layout.contiguous(2 * SIZE)
    q, k, v = counting_inputs(2, device)
    keys = iter([k, k if RANK else k[:, :1]])
    out = checkpoint(lambda q: attention(q, next(keys), v, layout), q.requires_grad_(), use_reentrant=False)
    with pytest.raises(RankMismatchError if RANK else ValueError, match="k and v must have the same"):
        out.sum().backward()
    for value in (1.0, 2.0):
        assert_values(attention(q, k, torch.full_like(v, value), layout).detach(), value)
