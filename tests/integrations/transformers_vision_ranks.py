"""Vision-language models against their stock selves. Runs on every rank of a torchrun launch."""

import copy
import warnings

import pytest
import torch
import transformers

from benchmarks.sweep.language_models import build_class
from sp_attn import RankMismatchError
from sp_attn.integrations.transformers import last_layout, parallelize, verify
from tests import graphs
from tests.distributed.harness import RANK, SIZE
from tests.integrations.transformers_models import (
    assert_close,
    assert_generates_alike,
    averaged,
    device,  # noqa: F401
    packed,
)
from tests.integrations.vision_models import CONFIGS, IMAGE, built, prompts


def pair(family, **options):
    return copy.deepcopy(built(family)), parallelize(copy.deepcopy(built(family)), **options)


def batch(family):
    return prompts(family, (2, 9, 1, 4), (5, 3), frames=0 if family in ("Gemma3", "Llava") else 3)


def assert_trains_alike(stock, model, inputs):
    real = inputs["input_ids"] > 0
    labels = inputs["input_ids"].masked_fill(~real | ~real.roll(1, 1), -100)
    expected, got = (each.train()(**inputs, labels=labels, use_cache=False) for each in (stock, model))
    used = []
    for each, outputs in ((stock, expected), (model, got)):
        outputs.loss.backward()
        used.append(
            {name: weight.grad.flatten() for name, weight in each.named_parameters() if weight.grad is not None}
        )
    logits, mean = last_layout(model).gather(got.logits), averaged(torch.cat(list(used[1].values())))
    assert got.logits.shape[1] < real.shape[1]
    assert used[0].keys() == used[1].keys()  # on every rank, as DDP needs
    assert_close(mean, torch.cat(list(used[0].values())))
    assert_close(got.loss, expected.loss)
    assert_close(logits[real], expected.logits[real])


@pytest.mark.parametrize("family", CONFIGS)
def test_training(family):
    stock, model = pair(family)
    model.gradient_checkpointing_enable()
    assert_trains_alike(stock, model, batch(family))


@pytest.mark.parametrize("family", ["Qwen3VL", "Gemma3"])
def test_ranks_without_an_image_or_its_tokens(family):
    assert_trains_alike(*pair(family), prompts(family, (1, 40)))


@pytest.mark.parametrize("family", CONFIGS)
def test_generate(family):
    assert_generates_alike(*pair(family), **batch(family), max_new_tokens=4)
    assert_generates_alike(*pair(family), **prompts(family, (2, 5, 3)), max_new_tokens=3, num_beams=2)


@pytest.mark.parametrize("family", ["Qwen3VL", "Gemma3"])
def test_decode_steps_are_replayed(family):
    with graphs.counted() as counts:
        assert_generates_alike(*pair(family, cuda_graphs=True), **batch(family), max_new_tokens=4)
    assert counts["replay"] == 2


@torch.no_grad()
def test_image_spans_stay_inside_packed_documents():
    stock, model = pair("Gemma3")
    inputs = prompts("Gemma3", (2, 9, 4))
    ids, kinds, pixels = (inputs[name] for name in ("input_ids", "token_type_ids", "pixel_values"))
    documents = zip(ids.split([12, 15], 1), kinds.split([12, 15], 1), pixels.split(1), strict=True)
    expected = [stock(input_ids=a, token_type_ids=b, pixel_values=c).logits for a, b, c in documents]
    got = model(input_ids=ids, token_type_ids=kinds, pixel_values=pixels, position_ids=packed([12, 15])).logits
    assert_close(got, torch.cat(expected, 1))


def test_each_rank_encodes_its_share_of_the_frames():
    _, model = pair("Qwen2_5_VL")
    rows = []
    model.model.visual.patch_embed.register_forward_hook(lambda _, __, out: rows.append(len(out)))
    model(**prompts("Qwen2_5_VL", (2,) * (SIZE + 1), frames=2 * SIZE))
    assert rows == [16, 2 * 16]


class Centred(torch.nn.Sequential):
    def forward(self, x):
        return super().forward(x) - super().forward(x).mean(0)


class CentredFrames(transformers.Qwen2_5_VLModel):
    def get_video_features(self, *args, **kwargs):
        outputs = super().get_video_features(*args, **kwargs)
        outputs.pooler_output = tuple(x - x.mean(0) for x in outputs.pooler_output)
        return outputs


@pytest.mark.parametrize("culprit", ["Centred", "CentredFrames"])
def test_code_that_may_mix_frames_gets_all_of_them(culprit):
    stock = copy.deepcopy(built("Qwen2_5_VL"))
    if culprit == "Centred":
        stock.model.visual.merger = Centred(stock.model.visual.merger)
    else:
        stock.model.__class__ = CentredFrames
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        assert_trains_alike(stock, parallelize(copy.deepcopy(stock)), batch("Qwen2_5_VL"))
    assert any(f"{culprit} has code of its own" in str(each.message) for each in warned)


@pytest.mark.parametrize("family", ["Qwen3VL", "Gemma3"])
def test_verify(family):
    assert verify(pair(family)[1], **batch(family)) < 1e-5


def test_bad_images_are_refused_on_every_rank():
    stock, model = pair("Qwen3VL")
    inputs = batch("Qwen3VL")
    with pytest.raises(RankMismatchError, match="pixel_values"):
        model(**{**inputs, "pixel_values": inputs["pixel_values"] + RANK})
    with pytest.raises(ValueError, match="Pass all that the processor returned"):
        model(**{**inputs, "pixel_values": inputs["pixel_values"][16:]})
    assert_trains_alike(stock, model, inputs)


def test_one_mask_for_all_layers_with_a_bidirectional_prefix():
    tower = {"num_hidden_layers": 1, "image_size": 4, "patch_size": 2, "vision_use_head": False, "projection_dim": 64}
    text = {"num_hidden_layers": 2, "use_bidirectional_attention": False}
    changes = {"image_token_index": IMAGE, "projection_dim": 64, "text_config": text, "vision_config": tower}
    stock = build_class(transformers.PaliGemmaForConditionalGeneration, changes)
    inputs = prompts("PaliGemma", (1, 20))
    inputs["token_type_ids"] = (torch.arange(27) >= 15).long().unsqueeze(0)  # 0 marks the prefix
    assert_close(parallelize(copy.deepcopy(stock))(**inputs).logits, stock(**inputs).logits)
