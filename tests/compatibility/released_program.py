"""A user's program for release 0.1.0 (commit de53866), on two CPU ranks. Never adapt it to a later change.

It uses only what that release's manual describes, and takes the path of a link profile.
"""

import copy
import math
import sys

import diffusers
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

from sp_attn import (
    Layout,
    Link,
    Links,
    RankMismatchError,
    ShardedKVCache,
    SkipCalibration,
    SkipSoftmax,
    SPAttention,
    UnsupportedError,
    VideoSparse,
    video_sparse_attn,
)
from sp_attn.integrations import yunchang
from sp_attn.integrations.diffusers import parallelize as parallelize_diffusers
from sp_attn.integrations.transformers import last_layout, parallelize

TOKENS, HEADS, HEAD_DIM = 24, 4, 16
EVERYTHING = torch.ones(TOKENS, TOKENS, dtype=torch.bool)
CAUSAL = EVERYTHING.tril()


def draw(count=3, tokens=TOKENS):
    torch.manual_seed(0)
    return torch.randn(count, 1, tokens, HEADS, HEAD_DIM).unbind()


def attention(q, k, v, visible=EVERYTHING, scale=HEAD_DIM**-0.5, softcap=None, sinks=None):
    """The output and the LSE on one device."""
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * scale
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    scores = scores.masked_fill(~visible, -math.inf)
    lse = scores.logsumexp(3)
    if sinks is not None:
        lse = lse.logaddexp(sinks[:, None])
    return torch.einsum("bhqk,bkhd->bqhd", (scores - lse[..., None]).exp(), v), lse


def error_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        return error
    raise AssertionError(f"{function} did not raise")


def layouts():
    q, k, v = draw()
    rank = dist.get_rank()
    positions_of_first_rank = {
        Layout.contiguous(seq_len=TOKENS, group=None): range(12),
        Layout.zigzag(seq_len=TOKENS, group=None): [*range(6), *range(18, 24)],
        Layout.from_lengths(lengths=[5, 19], group=None): range(5),
        Layout.from_ranges(ranges_per_rank=[[(0, 2), (9, 24)], [(2, 9)]], group=None): [0, 1, *range(9, 24)],
        Layout.replicated(seq_len=TOKENS, group=None): range(24),
        Layout.concat(Layout.replicated(4), Layout.contiguous(20)): range(14),
        Layout.balanced(cu_seqlens=[0, 7, TOKENS], group=None): None,  # which may improve between releases
    }
    for layout, positions in positions_of_first_rank.items():
        assert layout.seq_len == TOKENS and copy.deepcopy(layout) == layout
        assert rank or positions is None or layout.positions().tolist() == list(positions)
        assert_close(layout.shard(x=q, dim=1), q[:, layout.positions()])
        out = SPAttention(causal=True)(*map(layout.shard, (q, k, v)), layout)
        assert_close(layout.gather(x=out, dim=1), attention(q, k, v, CAUSAL)[0])


def strategies_and_gradients():
    mesh = init_device_mesh("cpu", (2,))
    for group, options in [
        (None, {"strategy": "auto", "links": Links.load(sys.argv[1])}),
        (None, {"strategy": "ulysses", "backend": "reference", "check": False}),
        (dist.new_group([0, 1]), {"strategy": "ring", "backend": "torch", "deterministic": True}),
        (mesh, {"strategy": "gather", "timeout": 60.0}),
        (None, {"strategy": "hybrid", "ulysses_degree": 2}),
    ]:
        inputs = [x.requires_grad_() for x in draw()]
        expected = torch.autograd.grad(attention(*inputs, CAUSAL)[0].square().sum(), inputs)
        attn = copy.deepcopy(SPAttention(group=group, causal=True, **options))
        layout = Layout.zigzag(TOKENS, group)
        attn(*map(layout.shard, inputs), layout).square().sum().backward()
        for x, gradient in zip(inputs, expected, strict=True):
            dist.all_reduce(x.grad)
            assert_close(x.grad, gradient)


def arguments_of_a_call():
    q, k, v = draw()
    layout = Layout.contiguous(TOKENS)
    local = {name: layout.shard(x) for name, x in (("q", q), ("k", k), ("v", v))}
    kept, sinks, documents = torch.arange(TOKENS) % 5 != 1, torch.randn(HEADS), torch.arange(TOKENS) >= 7
    visible = EVERYTHING.triu(-3).tril(2) & kept & (documents[:, None] == documents)
    attn = SPAttention(window_size=(3, 2), softmax_scale=0.3, softcap=2.0)
    masks = {"key_mask": layout.shard(kept[None], dim=-1), "cu_seqlens": [0, 7, TOKENS]}
    out, lse = attn(**local, layout=layout, **masks, sinks=sinks, tag=("step", 1), return_lse=True)
    assert_close((layout.gather(out), layout.gather(lse, dim=2)), attention(q, k, v, visible, 0.3, 2.0, sinks))

    expected = layout.shard(attention(q, k, v)[0])
    assert_close(SPAttention()(**local), expected)
    assert_close(SPAttention()(local["q"], k, v, layout, kv_layout=Layout.replicated(TOKENS)), expected)
    compiled = torch.compile(SPAttention(), backend="eager", fullgraph=True)
    assert_close(compiled(**local, layout=layout), expected)

    links = Links(intra=Link(latency=1e-5, bandwidth=1e9), inter=Link(2e-5, 1e8), ranks_per_node=2)
    plan = SPAttention(strategy="ring", backend="torch", links=links).explain(**local, layout=layout)
    assert (plan.strategy, plan.ulysses_degree, plan.backend, plan.backward_backend) == ("ring", 1, "torch", None)
    assert plan.bytes_sent == plan.bytes_received == local["k"].nbytes + local["v"].nbytes
    assert plan.predicted_seconds > 0 and "ring" in str(plan)


@torch.no_grad()
def cache():
    q, k, v = draw()
    attn, cache = SPAttention(causal=True), ShardedKVCache(group=None)
    prompt, token = Layout.zigzag(24), Layout.replicated(1)
    attn(*map(prompt.shard, (q, k, v)), prompt, cache=cache)
    cache.crop(n=23)
    cache.reorder(indices=[0, 0])
    last = [x[:, 23:].repeat(2, 1, 1, 1) for x in (q, k, v)]
    assert attn.explain(*last, token, cache=cache).strategy == "decode"
    assert_close(attn(*last, token, cache=cache)[1], attention(q, k, v)[0][0, 23:])
    assert cache.seq_len == 24 and cache.nbytes > 0
    cache.reset()
    assert cache.seq_len == cache.nbytes == 0


def errors():
    layout = Layout.contiguous(TOKENS)
    q, k, v = map(layout.shard, draw())
    assert isinstance(error_of(SPAttention, strategy="spiral"), ValueError)
    assert isinstance(error_of(SPAttention(), q, k, v, "contiguous"), TypeError)
    assert isinstance(error_of(Links.load, "no such file.json"), ValueError)
    refusal = error_of(SPAttention(), q, k, v, layout, cu_seqlens=[0, TOKENS], cache=ShardedKVCache())
    assert all(isinstance(refusal, kind) for kind in (UnsupportedError, NotImplementedError, ValueError))
    mismatch = error_of(SPAttention(causal=dist.get_rank() == 1), q, k, v, layout)
    assert isinstance(mismatch, RankMismatchError) and isinstance(mismatch, RuntimeError)
    assert "causal: False on rank 0; True on rank 1" in str(mismatch)


def skip_softmax():
    group = {"threshold_scale_factor": {"coefficients": {"a": 2.0, "b": 3.0}}, "ignore": ["blocks.1"]}
    calibration = SkipCalibration.load({"sparse_attention_config": {"config_groups": {"group_0": group}}})
    assert calibration and calibration.ignores("transformer.blocks.1.attn1")
    curve = calibration.for_layer("transformer.blocks.0.attn1")
    skip = SkipSoftmax(threshold=None, target_sparsity=0.5, calibration=curve, disabled_until_timestep=0.8)
    assert math.isclose(skip.factor(kv_len=100, timestep=0.2), 2 * math.exp(1.5))
    assert skip.factor(100, timestep=0.9) is None
    q, k, v = draw()  # one tile of keys, which is always kept
    layout = Layout.contiguous(TOKENS)
    out = SPAttention(skip_softmax=skip)(*map(layout.shard, (q, k, v)), layout, timestep=0.2)
    assert_close(layout.gather(out), attention(q, k, v)[0])


def video_sparse_attention():
    """With every tile kept and a gate of 0, it is dense attention."""
    q, k, v = draw(tokens=128)
    expected = attention(q, k, v, torch.tensor(True))[0]
    layout, gate = Layout.contiguous(128), torch.zeros_like(q)
    for kept in ({"topk": 2}, {"sparsity": 0.0}):
        attn = SPAttention(sparse=VideoSparse(grid=(4, 4, 8), tile=(4, 4, 4), **kept))
        assert_close(layout.gather(attn(*map(layout.shard, (q, k, v)), layout, gate=layout.shard(gate))), expected)
    q, k, v, gate = (x.transpose(1, 2) for x in (q, k, v, gate))
    sizes = torch.tensor([64, 64])
    out = video_sparse_attn(q, k, v, sizes, sizes, topk=2, block_size=(4, 4, 4), compress_attn_weight=gate)
    assert_close(out.transpose(1, 2), expected)


def yunchang_layers():
    rank, whole = dist.get_rank(), draw()
    expected = attention(*whole, CAUSAL)[0]

    def shards(extract, ring_degree):
        return [extract(x, rank, world_size=2, rd=ring_degree, ud=2 // ring_degree) for x in (*whole, expected)]

    yunchang.set_seq_parallel_pg(sp_ulysses_degree=1, sp_ring_degree=2, rank=rank, world_size=2)
    assert yunchang.EXTRACT_FUNC_DICT["zigzag"] is yunchang.zigzag_extract_local
    *inputs, out = shards(yunchang.zigzag_extract_local, 2)
    layer = yunchang.LongContextAttention(ring_impl_type="zigzag", attn_type=yunchang.AttnType.TORCH_FLASH)
    assert_close(layer(*inputs, causal=True), out)
    assert_close(
        yunchang.LongContextAttentionQKVPacked(ring_impl_type="zigzag")(torch.stack(inputs, 2), causal=True), out
    )
    yunchang.set_seq_parallel_pg(2, 1, rank, 2)
    *inputs, out = shards(yunchang.basic_extract_local, 1)
    assert_close(yunchang.UlyssesAttention(dist.group.WORLD)(*inputs, causal=True), out)


def language_model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    stock = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=4)).eval()
    ids = torch.randint(3, 64, (2, 11))
    model = parallelize(model=copy.deepcopy(stock), group=None, strategy="ring")
    got, expected = model(ids, labels=ids), stock(ids, labels=ids)
    assert_close((got.loss, last_layout(model).gather(got.logits)), (expected.loss, expected.logits))
    cache = transformers.DynamicCache()
    assert_close(model.generate(ids, max_new_tokens=2, past_key_values=cache), stock.generate(ids, max_new_tokens=2))
    assert cache.layers[0].nbytes > 0


def diffusion_model():
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 3, "attention_head_dim": 16, "text_dim": 8, "ffn_dim": 8, "num_layers": 1}
    model = diffusers.WanTransformer3DModel(**sizes)
    inputs = torch.randn(1, 16, 3, 6, 10), torch.tensor([500]), torch.randn(1, 7, 8)
    expected = model(*inputs).sample
    assert parallelize_diffusers(pipeline_or_transformer=model, group=None, check=False) is model
    assert_close(model(*inputs).sample, expected)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    layouts()
    strategies_and_gradients()
    arguments_of_a_call()
    cache()
    errors()
    skip_softmax()
    video_sparse_attention()
    yunchang_layers()
    language_model()
    diffusion_model()
    dist.barrier()
    dist.destroy_process_group()
    print("the program has finished")
