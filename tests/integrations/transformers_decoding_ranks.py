"""Decode steps, eager and from CUDA graphs. Runs on every rank of a torchrun launch, over NCCL if there is a GPU.

A GPU runs bf16, where graphs must give the bits of eager steps. The CPU runs fp32, and both must match the stock model.
"""

import copy

import pytest
import torch
from transformers import DynamicCache, LogitsProcessorList

from sp_attn import RankMismatchError, UnsupportedError
from sp_attn.integrations.transformers import parallelize
from sp_attn.kernels.decode.plain import PlainStep
from tests import graphs
from tests.distributed.harness import DTYPE, HEAD_DIM, ON_GPU, RANK, SIZE, needs_ranks, several_ranks
from tests.integrations import transformers_models as tiny
from tests.integrations.transformers_models import cache_of, device, left_padded, passed, tokens  # noqa: F401

WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True}


@pytest.fixture(autouse=True)
def counts():
    with torch.no_grad(), graphs.counted() as counted:
        yield counted


@pytest.fixture(autouse=True)
def sums_over_all_slots(monkeypatch):
    """As in a capture. Outside one the CPU's kernel leaves out empty slots, which changes the order of its sums."""
    stock = PlainStep.attend
    monkeypatch.setattr(PlainStep, "attend", lambda self, cache, q, _: stock(self, cache, q, cache.k.shape[1] - 1))


@pytest.fixture
def build(device):  # noqa: F811
    def built(family="Llama", **changes):
        return tiny.build(family, **{"head_dim": HEAD_DIM, **changes}).to(device, DTYPE).eval()

    return built


def generated(model, **settings):
    moved = {name: x.to(model.device) if isinstance(x, torch.Tensor) else x for name, x in settings.items()}
    torch.manual_seed(0)
    return model.generate(**{"max_new_tokens": 5, **WITH_LOGITS, **moved})


def three_ways(stock):
    return stock, parallelize(copy.deepcopy(stock)), parallelize(copy.deepcopy(stock), cuda_graphs=True)


def assert_alike(stock, eager, replayed):
    """Each is a list of tensors."""
    torch.testing.assert_close(replayed, eager, rtol=0, atol=0)
    if not ON_GPU:
        torch.testing.assert_close(eager, stock, rtol=1e-4, atol=1e-4)


def assert_generate_alike(models, **settings):
    outputs = [generated(model, **settings) for model in models]
    assert_alike(*([output.sequences, *output.logits] for output in outputs))


def test_changing_prompts(build, counts):
    models = three_ways(build())
    prompts = [{"input_ids": tokens(1, 33)}, left_padded(17, 1, 9), {"input_ids": tokens(1, 33, seed=1)}]
    for prompt in [*prompts, {"input_ids": tokens(2, 1)}]:
        assert_generate_alike(models, **prompt)
    assert counts == {"capture": 4, "replay": 4 * 3}


@pytest.mark.parametrize(
    "settings",
    [
        {**left_padded(17, 1, 9), "num_beams": 2},
        {**left_padded(17, 1, 9), "do_sample": True},
        {**left_padded(4, 1, 2), "prefill_chunk_size": 1},
        {"input_ids": tokens(1, 4).repeat(1, 3), "prompt_lookup_num_tokens": 4, "max_new_tokens": 8},
        {"input_ids": tokens(1, 9), "guidance_scale": 2.0, "negative_prompt_ids": tokens(1, 5, seed=1)},
    ],
    ids=["beams", "sampling", "chunks of one", "speculation", "guidance"],
)
def test_ways_to_generate(build, counts, settings):
    assert_generate_alike(three_ways(build()), **settings)
    assert counts["replay"]


def test_a_cache_that_outgrows_its_capacity(build, counts, monkeypatch):
    monkeypatch.setattr("sp_attn.integrations.transformers.cache._LEAST_SPARE_TOKENS", 4)
    assert_generate_alike(three_ways(build()), **left_padded(9, 5), max_new_tokens=14)
    assert counts == {"capture": 3, "replay": 10}


def test_a_window_that_rolls(build):
    def logits(model):
        found, prompt = [], {name: x.to(model.device) for name, x in left_padded(70, 45).items()}
        model.register_forward_hook(lambda _, __, outputs: found.append(outputs.logits[:, -1]))
        model.generate(**prompt, max_new_tokens=12)
        return found

    assert_alike(*map(logits, three_ways(build("Gemma2"))))


def test_a_model_that_changes_inside_generate(build, counts):
    def logits(model):
        def change(ids, scores):
            model.model.layers[0].self_attn.scaling = 0.5 if ids.shape[1] > 11 else 0.1
            return scores

        settings = {"max_new_tokens": 7, "logits_processor": LogitsProcessorList([change])}
        return list(generated(model, input_ids=tokens(1, 9), **settings).logits)

    assert_alike(*map(logits, three_ways(build())))
    assert counts == {"capture": 2, "replay": 4}


def test_a_loop_of_ones_own_with_changes_between_its_steps(build, counts):
    def logits(model):
        ids = tokens(2, 400).to(model.device)
        cache, found = cache_of(model(ids[:, :9])), []

        def step(length=1):
            start, rows = cache.get_seq_length(), len(found[-1]) if found else 2
            found.append(model(ids[:rows, start : start + length], **passed(model, cache)).logits)

        for change in (
            lambda: None,
            lambda: cache.crop(-1),
            lambda: model.model.norm.weight.mul_(2),
            lambda: setattr(model.model.norm, "weight", torch.nn.Parameter(model.model.norm.weight + 1)),
            lambda: setattr(model.model.layers[0].self_attn, "scaling", 0.125),
            lambda: step(7),
            lambda: step(300),
            lambda: (cache.batch_select_indices(torch.tensor([1])), found.append(found[-1][1:])),
        ):
            change()
            step()
            step()
        return found

    assert_alike(*map(logits, three_ways(build())))
    assert counts == {"capture": 5, "replay": 11}


@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize("prompt", [{"input_ids": tokens(1, 33)}, left_padded(17, 1, 9)], ids=["plain", "padded"])
def test_a_step_of_generate_reads_nothing_on_the_host(build, prompt, cuda_graphs):
    model, guarded = parallelize(build(), cuda_graphs=cuda_graphs), []

    def begin(*_):
        guarded.append(graphs.no_host_reads() if len(guarded) >= 2 else None)  # the first step reserves and captures
        guarded[-1] and guarded[-1].__enter__()

    def end(*_):
        guarded[-1] and guarded[-1].__exit__(None, None, None)

    model.register_forward_pre_hook(begin)
    model.register_forward_hook(end, always_call=True)
    generated(model, **prompt)
    assert sum(map(bool, guarded)) == 3


def test_a_step_of_ones_own_reads_nothing_without_the_check(build):
    model = parallelize(build(), check=False)
    ids = tokens(1, 11).to(model.device)
    cache = cache_of(model(ids[:, :9]))
    model(ids[:, 9:10], **passed(model, cache))
    with graphs.no_host_reads():
        model(ids[:, 10:], **passed(model, cache))
    assert cache.get_seq_length() == 11


def caches_of_each_forward(model):
    """generate() frees tokens only in a cache that it does not hand out."""
    caches = []
    model.register_forward_hook(lambda _, __, outputs: caches.append(cache_of(outputs)))
    return caches


@pytest.mark.parametrize("length", [80, pytest.param(10_000, marks=needs_ranks(1))])
def test_a_window_layers_memory_stays_flat(build, length):
    model, sizes = parallelize(build("Gemma2"), cuda_graphs=ON_GPU), []
    caches = caches_of_each_forward(model)

    def note(ids, scores):
        sizes.append([layer.nbytes for layer in caches[0].layers])
        return scores

    model.generate(tokens(1, 400).to(model.device), max_new_tokens=length, logits_processor=LogitsProcessorList([note]))
    windowed, full = zip(*sizes[1:], strict=True)
    assert caches[0].get_seq_length() == 399 + length
    assert len(set(windowed)) == 1 and windowed[0] < full[0] / 4


@pytest.mark.parametrize("is_passed_in", [False, True])
def test_a_cache_that_the_caller_holds_keeps_all_tokens_for_cropping(build, is_passed_in):
    model, cache = parallelize(build("Mistral")), DynamicCache()
    ids = tokens(1, 60).to(model.device)
    if is_passed_in:
        model.generate(ids, max_new_tokens=3, **passed(model, cache))
    else:
        cache = cache_of(generated(model, input_ids=ids))
    cache.crop(10 - cache.get_seq_length())
    got, expected = model(ids[:, 10:11], **passed(model, cache)).logits, model(ids[:, :11]).logits[:, 10:]
    torch.testing.assert_close(got, expected, rtol=0, atol=0.1 if ON_GPU else 1e-4)


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_a_crop_back_to_freed_tokens_is_refused(build, cuda_graphs):
    model = parallelize(build("Mistral"), cuda_graphs=cuda_graphs)
    caches = caches_of_each_forward(model)
    token = model.generate(tokens(1, 60).to(model.device), max_new_tokens=5)[:, -1:]
    cache = caches[0]
    cache.crop(-32)
    assert model(token, **passed(model, cache)).logits.isfinite().all()
    cache.crop(-2)
    with pytest.raises(UnsupportedError, match="freed"):
        model(token, **passed(model, cache))


@several_ranks
def test_ranks_that_choose_other_tokens_are_refused(build):
    def own_token(ids, scores):
        return scores.index_fill(1, torch.tensor([2 + RANK], device=scores.device), 1e4)

    with pytest.raises(RankMismatchError, match="with the tokens"):
        generated(parallelize(build()), input_ids=tokens(1, 9), logits_processor=LogitsProcessorList([own_token]))


@pytest.mark.parametrize("column", [0, -1])
def test_a_mask_that_changes_inside_generate_is_refused(build, column):
    def hide(_, args, kwargs):
        if kwargs["input_ids"].shape[1] == 1:
            kwargs["attention_mask"][0, column] = 0

    model = parallelize(build())
    model.register_forward_pre_hook(hide, with_kwargs=True)
    with pytest.raises(UnsupportedError, match="attention_mask differs"):
        generated(model, **left_padded(9, 5))


def test_what_cannot_be_replayed_is_refused(build):
    with pytest.raises(UnsupportedError, match="backend='torch'"):
        parallelize(build(), cuda_graphs=True, backend="torch")
    with pytest.raises(ValueError, match="no decode steps"):
        parallelize(build(head="ForSequenceClassification"), cuda_graphs=True)
    model, prompt = parallelize(build(), cuda_graphs=True), {"input_ids": tokens(1, 9)}
    with pytest.raises(UnsupportedError, match="use_cache=True"):
        generated(model, **prompt, use_cache=False)
    with model.model.layers[1].register_forward_hook(lambda *_: None) if RANK == SIZE - 1 else torch.no_grad():  # noqa: SIM117
        with pytest.raises((UnsupportedError, RankMismatchError), match=r"the hook .* on layers\.1"):
            generated(model, **prompt)


def test_a_layer_that_waits_for_the_device_is_named_and_the_cache_stays(build):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = parallelize(build(rope_parameters=rope, max_position_embeddings=8), cuda_graphs=True)
    ids = tokens(1, 10).to(model.device)
    cache = cache_of(model(ids[:, :9]))
    with pytest.raises(UnsupportedError, match=r"rotary_emb \(LlamaRotaryEmbedding\), which fails in a capture"):
        model(ids[:, 9:], **passed(model, cache))
    assert cache.get_seq_length() == 9
    assert_generate_alike(three_ways(build()), input_ids=ids, do_sample=True)
