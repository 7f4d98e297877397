"""The chunked loss and `token_log_probs` against the stock model. Runs on every rank of a torchrun launch."""

import copy
import io
import warnings

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from sp_attn import UnsupportedError
from sp_attn.bench.instruments import peak_bytes
from sp_attn.bench.timing import largest
from sp_attn.integrations.transformers import chunked_head, last_layout, parallelize, token_log_probs
from sp_attn.integrations.transformers.deferred_logits import is_deferred
from tests.distributed.harness import RANK, SIZE, needs_ranks
from tests.integrations.transformers_models import (
    VOCABULARY,
    assert_close,
    assert_trains_alike,
    averaged,
    build,
    device,  # noqa: F401
    gradients,
    left_padded,
    packed,
    pair,
    tokens,
)

CPU = torch.device("cpu")
IDS = tokens(2, 23)
LABELS = IDS.masked_fill(torch.arange(23) % 5 == 2, -100)
HEADS = {
    "plain": ("Llama", {}),
    "softcap": ("Gemma2", {"final_logit_softcapping": 1.5}),  # its head is tied to its embedding
    "multiplied": ("Cohere2", {"logit_scale": 0.3}),
    "divided": ("Granite", {"logits_scaling": 3.0}),
    "bias": ("Phi", {"partial_rotary_factor": 0.5}),
}
every_head = pytest.mark.parametrize(("family", "config"), HEADS.values(), ids=HEADS)


@pytest.fixture(autouse=True)
def chunks_of_three_tokens(monkeypatch):
    """And a loss that cannot use them is an error."""
    monkeypatch.setattr(chunked_head, "CPU_CHUNK_LOGITS", 3 * VOCABULARY)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the loss holds all logits")
        yield


def stock_log_probs(stock, input_ids, **inputs):
    logits = stock(input_ids, use_cache=False, **inputs).logits
    return logits[:, :-1].log_softmax(2).gather(2, input_ids[:, 1:, None])[..., 0]


def sharded(model):
    """The head is a unit of its own, so FSDP frees its weights before the loss."""
    mesh = init_device_mesh("cpu", (SIZE,))
    for module in (*model.model.layers, model.lm_head, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    return model


def whole_gradients(model):
    slopes = (weight.grad for weight in model.parameters())
    return torch.cat([(x.full_tensor() if hasattr(x, "full_tensor") else x).flatten() for x in slopes])


@every_head
def test_loss_gradients_and_logits(family, config):
    stock, model = pair(family, config=config)
    assert is_deferred(model(IDS, labels=LABELS).logits)
    assert_trains_alike(stock, model, input_ids=IDS, labels=LABELS)


def test_own_targets_and_ranks_without_any():
    targets = tokens(2, 23, seed=1).masked_fill(torch.arange(23) < 22, 7)
    assert_trains_alike(*pair(), input_ids=IDS, labels=IDS, shift_labels=targets, ignore_index=7, num_items_in_batch=5)


@pytest.mark.parametrize("adapter", [{"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head"]}], ids=str)
def test_an_adapter_on_the_head(adapter):
    import peft

    slopes = []
    for model in pair():
        torch.manual_seed(1)
        config = peft.LoraConfig(**{"target_modules": ["q_proj"], **adapter}, init_lora_weights=False)
        peft.get_peft_model(model, config)(input_ids=IDS, labels=LABELS).loss.backward()
        slopes.append(torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad]))
    assert_close(averaged(slopes[1]), slopes[0])


def test_a_second_loss_on_the_logits():
    stock, model = pair("Gemma2", config={"final_logit_softcapping": 1.5})
    expected, got = (each(IDS, labels=LABELS) for each in (stock, model))
    (expected.loss + expected.logits.square().mean()).backward()
    (got.loss + last_layout(model).gather(got.logits).square().mean()).backward()
    assert_close(averaged(gradients(model)), gradients(stock))


def stored_and_loaded(x):
    torch.save(x, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


def edited_through_a_view(x):
    x[:, 1].zero_()
    return x + 1


READERS = {
    "argmax": lambda x: x.argmax(2),
    "numpy": lambda x: torch.from_numpy(x.detach().numpy()),
    "list": lambda x: torch.tensor(x.tolist()),
    "stored": stored_and_loaded,
    "copied": lambda x: copy.deepcopy(x.detach()),
    "in place": lambda x: x.mul_(2).clamp(max=1),
    "in a view": edited_through_a_view,
    "cast and reshaped": lambda x: (x.double() / 2).view(-1, VOCABULARY),
    "joined": lambda x: torch.cat([x, x * x]),
}


def test_logits_read_as_a_plain_tensor_of_their_own_step():
    stock, model = pair()
    outputs = {name: model(IDS, labels=LABELS) for name in READERS}
    whole = stock(IDS).logits
    outputs["argmax"].loss.backward()
    torch.nn.init.zeros_(model.lm_head.weight)  # as an optimizer changes it
    for name, read in READERS.items():
        assert_close(read(outputs[name].logits), read(last_layout(model).shard(whole)))
    assert "tensor([[[" in repr(model(IDS, labels=LABELS).logits).lower().replace("deferred", "tensor")


def test_autocast():
    stock, model = pair("Gemma2", config={"final_logit_softcapping": 1.5})
    exact = copy.deepcopy(stock)
    exact(IDS, labels=LABELS).loss.backward()
    with torch.autocast("cpu", torch.bfloat16):
        expected, got = (each(IDS, labels=LABELS) for each in (stock, model))
    (expected.loss + got.loss).backward()
    errors = [(x - gradients(exact)).norm() for x in (averaged(gradients(model)), gradients(stock))]
    assert errors[0] <= 2 * errors[1]
    assert (got.loss.dtype, got.logits.dtype) == (expected.loss.dtype, expected.logits.dtype)


@pytest.mark.slow
def test_compiled():
    stock, model = pair("Gemma2", config={"final_logit_softcapping": 1.5})
    model.compile(backend="aot_eager")
    assert_trains_alike(stock, model, input_ids=IDS, labels=LABELS)


def test_a_head_that_cannot_be_chunked_is_exact_and_says_so():
    class OwnHead(torch.nn.Linear):
        def forward(self, hidden):
            return super().forward(hidden).relu()

    stock, model = pair()
    stock.lm_head.__class__ = model.lm_head.__class__ = OwnHead
    with pytest.warns(UserWarning, match="holds all logits"):
        assert_trains_alike(stock, model, input_ids=IDS, labels=LABELS)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def halved_in_backward(x):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient / 2)


def lowered_through_an_alias(x):
    x.data[..., ::2] -= 5


def after_head(change):
    return lambda head: head.register_forward_hook(lambda _, __, logits: change(logits))


CHANGES = {
    "detach": after_head(lambda x: x * 0.1 + x.detach() * 0.9),
    "no_grad": after_head(lambda x: x + torch.no_grad()(torch.tanh)(x)),
    "function": after_head(Reversed.apply),
    "tensor hook": after_head(halved_in_backward),
    "alias": after_head(lowered_through_an_alias),
    "module hook": lambda head: head.register_full_backward_pre_hook(lambda _, slopes: (slopes[0] / 2,)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_that_no_formula_shows_is_exact_and_says_so(change):
    stock, model = pair("Gemma2", config={"final_logit_softcapping": 1.5})
    change(stock.lm_head), change(model.lm_head)
    with pytest.warns(UserWarning, match="holds all logits"):
        assert_trains_alike(stock, model, input_ids=IDS, labels=LABELS)


def test_a_changed_gradient_under_fsdp():
    stock, model = pair()
    for each in (stock, sharded(model)):
        CHANGES["detach"](each.lm_head)
    stock(IDS, labels=LABELS).loss.backward()
    with pytest.warns(UserWarning, match="holds all logits"):
        model(IDS, labels=LABELS).loss.backward()
    assert_close(whole_gradients(model), gradients(stock))


def retained(outputs):
    outputs.logits.retain_grad()
    outputs.loss.backward()
    return outputs.logits.grad


@pytest.mark.parametrize("read", [retained, lambda outputs: torch.autograd.grad(outputs.loss, outputs.logits)[0]])
def test_the_gradient_of_the_logits_can_be_read(read):
    stock, model = pair()
    with pytest.warns(UserWarning, match="holds all logits"):
        got = read(model(IDS, labels=LABELS))
    assert_close(got / SIZE, last_layout(model).shard(read(stock(IDS, labels=LABELS))))


def test_chunks_can_be_turned_off():
    _, model = pair(chunked_loss=False)
    outputs = model(IDS, labels=LABELS)
    outputs.logits.retain_grad()
    outputs.loss.backward()
    assert type(outputs.logits) is torch.Tensor and outputs.logits.grad.any()
    with pytest.raises(ValueError, match="drop chunked_loss"):
        parallelize(build(head="Model"), chunked_loss=True)


@every_head
def test_token_log_probs(family, config):
    stock, model = pair(family, config=config)
    expected, got = stock_log_probs(stock, IDS), token_log_probs(model, IDS)
    for log_probs in (expected, got):
        log_probs.sum(1).div(-100).square().sum().backward()
    assert_close(averaged(gradients(model)), gradients(stock))
    assert_close(got, expected)


def test_token_log_probs_of_padded_packed_and_short_rows():
    stock, model = pair()
    batch, positions = left_padded(23, 9), packed((9, 14), (20, 3))
    with torch.inference_mode():
        got = [token_log_probs(model, **batch), token_log_probs(model, IDS, position_ids=positions)]
        short = [token_log_probs(model, IDS[:, :length]) for length in (1, 2)]
        real = batch["attention_mask"][:, :-1].bool()
        assert_close(got[0][real], stock_log_probs(stock, **batch)[real])
        assert_close(got[1], stock_log_probs(stock, IDS, position_ids=positions))
        assert_close(short, [stock_log_probs(stock, IDS[:, :length]) for length in (1, 2)])


@pytest.mark.parametrize(
    "wrap",
    [DistributedDataParallel, lambda model: DistributedDataParallel(model, find_unused_parameters=True), sharded],
    ids=["ddp", "ddp that searches the graph", "fsdp2"],
)
def test_under_wrappers(wrap):
    stock, model = pair()
    model = wrap(model)
    for each, log_probs in ((stock, stock_log_probs), (model, token_log_probs)):
        each(IDS, labels=LABELS).loss.backward()
        log_probs(each, IDS).mean().backward()
    assert_close(whole_gradients(model), gradients(stock))


def test_token_log_probs_refuses():
    stock, model = pair()
    with pytest.raises(ValueError, match=r"call parallelize\(model\) first"):
        token_log_probs(stock, IDS)
    with pytest.raises(UnsupportedError, match="predicts no next token"):
        token_log_probs(parallelize(build(head="Model")), IDS)
    with pytest.raises(Exception, match="drop labels"):
        token_log_probs(model, IDS, **({} if RANK else {"labels": IDS}))


@pytest.mark.parametrize("kind", ["loss", "token_log_probs"])
def test_memory_stays_far_below_a_shards_logits(kind, monkeypatch):
    vocabulary, per_rank = 8192, 512
    monkeypatch.setattr(chunked_head, "CPU_CHUNK_LOGITS", 16 * vocabulary)
    _, model = pair("Gemma2", config={"vocab_size": vocabulary, "attn_logit_softcapping": None})
    ids = tokens(1, per_rank * SIZE)

    def step():
        (model(ids, labels=ids).loss if kind == "loss" else token_log_probs(model, ids).sum()).backward()

    step()
    assert largest(peak_bytes(step, CPU), CPU) < per_rank * vocabulary * 4  # whole, they would be held four times


@needs_ranks(4)
def test_beside_tensor_parallelism():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("sp", "tp"))
    stock, model = pair(group=mesh["sp"])
    for layer in model.model.layers:
        plan = dict.fromkeys(("self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj"), ColwiseParallel())
        plan |= dict.fromkeys(("self_attn.o_proj", "mlp.down_proj"), RowwiseParallel())
        parallelize_module(layer, mesh["tp"], plan)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh["sp"])
    expected, got = (each(IDS, labels=LABELS).loss for each in (stock, model))
    (expected + got).backward()
    assert_close(whole_gradients(model), gradients(stock))
    assert_close(got, expected)
