import copy
import dataclasses
import json
import math
import pickle

import numpy as np
import pytest
import torch

from sp_attn.features.skip_softmax import SkipCalibration, SkipSoftmax

FORMULA = "a * exp(b * target_sparsity)"
LAYER = "transformer.blocks.5.attn1"


def grouped(a=2142.7, b=4.28, ignore=("blocks.0.attn2", "blocks.1.attn2"), formula=FORMULA):
    group = {
        "algorithm": "skip_softmax",
        "targets": ["WanAttention"],
        "ignore": ignore,
        "target_sparsity": 0.5,
        "disabled_until_timestep": 0.9,
        "threshold_scale_factor": {"formula": formula, "coefficients": {"a": a, "b": b}},
    }
    return {"num_layers": 40, "sparse_attention_config": {"config_groups": {"group_0": group}}}


def older(a=7.93, b=8.61):
    scale = {"formula": FORMULA, "prefill": {"a": a, "b": b}, "decode": {"a": 1, "b": 1}}
    return {"sparse_attention_config": {"threshold_scale_factor": scale}}


def save(folder, **configs):
    for expert, config in configs.items():
        (folder / expert).mkdir()
        data = config if isinstance(config, bytes) else json.dumps(config).encode()
        (folder / expert / "config.json").write_bytes(data)
    return folder


def test_default_is_dense():
    skip = SkipSoftmax()
    assert skip.factor(4096) is None
    assert not (skip.is_configured or skip.is_gated or skip.needs_calibration)


def test_sparsity_without_a_curve_has_no_factor():
    skip = SkipSoftmax(target_sparsity=0.5)
    assert skip.factor(4096) is None
    assert skip.is_configured and skip.needs_calibration
    assert not SkipSoftmax(threshold=0.01, target_sparsity=0.5).needs_calibration


@pytest.mark.parametrize(("curve", "factor"), [((100, 0), 100), ((2, 1), 2 * math.exp(0.5))])
def test_curve_gives_the_same_factor_at_any_length(curve, factor):
    skip = SkipSoftmax(target_sparsity=0.5, calibration=curve)
    assert [skip.factor(4096), skip.factor(8192)] == pytest.approx([factor, factor])
    assert not skip.needs_calibration


def test_threshold_scales_with_the_key_length():
    skip = SkipSoftmax(threshold=0.01)
    assert [skip.factor(4096), skip.factor(8192)] == pytest.approx([40.96, 81.92])


@pytest.mark.parametrize(("threshold", "factor"), [(0.02, 20), (0, 0)])
def test_threshold_outranks_a_calibrated_sparsity(threshold, factor):
    skip = SkipSoftmax(threshold, target_sparsity=0.65, disabled_until_timestep=0.86, calibration=(100, 0))
    assert skip.factor(1000) == pytest.approx(factor)


@pytest.mark.parametrize("wrap", [float, np.float64, torch.tensor, lambda t: torch.tensor([t]).bfloat16()])
def test_gate_keeps_early_steps_dense(wrap):
    skip = SkipSoftmax(threshold=0.5, disabled_until_timestep=0.6)
    assert [skip.factor(8, wrap(t)) for t in (1.0, 0.9, 0.6, 0.3, 0.0)] == [None, None, 4, 4, 4]


def test_gate_is_open_without_a_timestep_or_a_cutoff():
    assert SkipSoftmax(threshold=0.5, disabled_until_timestep=0.6).factor(8) == 4
    assert SkipSoftmax(threshold=0.5).factor(8, 1.0) == 4


@pytest.mark.parametrize("timestep", [250, -0.1, math.nan, torch.tensor([999])])
def test_unnormalised_timestep(timestep):
    with pytest.raises(ValueError, match="training steps"):
        SkipSoftmax(threshold=0.5, disabled_until_timestep=0.6).factor(8, timestep)


@pytest.mark.parametrize("timestep", [torch.zeros(2), torch.zeros(1, device="meta"), "0.5"])
def test_timestep_that_is_not_one_number_on_the_host(timestep):
    with pytest.raises((TypeError, ValueError), match="one-element CPU tensor"):
        SkipSoftmax(threshold=0.5).factor(8, timestep)


BAD_FIELDS = {
    "target_sparsity": [1.5, -0.1, math.nan],
    "disabled_until_timestep": [1.2, -1, math.nan, None],
    "threshold": [-1, math.inf, math.nan, "0.1", True],
    "calibration": [(1,), (math.nan, 1), (-1, 1), (4.28, 2142.7), {"a": 1, "b": 2}],
}


@pytest.mark.parametrize(("field", "value"), [(f, v) for f, values in BAD_FIELDS.items() for v in values])
def test_bad_value_names_its_field(field, value):
    with pytest.raises(ValueError, match=field):
        SkipSoftmax(**{field: value})


def test_is_a_value():
    skip = SkipSoftmax(1.0, 0.5, 0.0, (2.0, 1.0))
    respelled = SkipSoftmax(1, np.float32(0.5), -0.0, [2, np.int64(1)])
    for other in (respelled, copy.deepcopy(skip), pickle.loads(pickle.dumps(skip))):
        assert (other, hash(other), repr(other)) == (skip, hash(skip), repr(skip))
    with pytest.raises(dataclasses.FrozenInstanceError):
        skip.threshold = 2.0


def test_grouped_checkpoint_from_every_source(tmp_path):
    save(tmp_path, transformer=grouped())
    paths = [tmp_path, str(tmp_path), tmp_path / "transformer", tmp_path / "transformer" / "config.json"]
    for source in (grouped(), grouped()["sparse_attention_config"], *paths):
        expected = {"transformer": (2142.7, 4.28, ("blocks.0.attn2", "blocks.1.attn2"))}
        assert SkipCalibration.load(source).by_expert == expected


def test_older_checkpoint_reaches_the_factor(tmp_path):
    curve = SkipCalibration.load(save(tmp_path, transformer=older())).for_layer(LAYER)
    skip = SkipSoftmax(target_sparsity=0.65, disabled_until_timestep=0.86, calibration=curve)
    assert skip.factor(4096, 0.3) == pytest.approx(7.93 * math.exp(8.61 * 0.65))


def test_which_curve_wins():
    def curve(groups):
        return SkipCalibration.load({**older()["sparse_attention_config"], "config_groups": groups})

    both = {"threshold_scale_factor": {"coefficients": {"a": 1, "b": 2}, "prefill": {"a": 3, "b": 4}}}
    prefill = {"threshold_scale_factor": {"prefill": {"a": 5, "b": 6}}}
    assert curve({"x": {"algorithm": "other"}, "y": both, "z": prefill}).for_layer(LAYER) == (1, 2)
    assert curve({"z": prefill, "y": both}).for_layer(LAYER) == (5, 6)
    top_level = curve({"x": {"algorithm": "skip_softmax", "ignore": ["blocks.0"]}, "y": both})
    assert top_level.by_expert == {"transformer": (7.93, 8.61, ("blocks.0",))}


@pytest.mark.parametrize("config", [{}, {"num_layers": 2}, {"sparse_attention_config": None}, older(b=None)])
def test_checkpoint_without_a_whole_curve(config):
    calibration = SkipCalibration.load(config)
    assert not calibration
    assert calibration.for_layer(LAYER) is None


def test_ignored_layers_are_kept_without_a_curve():
    group = {"algorithm": "skip_softmax", "ignore": ["blocks.1.*"]}
    calibration = SkipCalibration.load({"config_groups": {"group_0": group}})
    assert not calibration and calibration.for_layer("transformer.blocks.0.attn1") is None
    assert [calibration.ignores(f"transformer.blocks.{block}.attn1") for block in (0, 1)] == [False, True]


@pytest.mark.parametrize(
    ("layer", "ignored"),
    [
        ("transformer.blocks.1.attn2", True),
        ("transformer.blocks.1.attn2.attn", True),
        ("transformer._orig_mod.blocks.1.attn2", True),
        ("transformer.blocks.1._orig_mod.attn2", True),
        ("transformer.blocks.10.attn2", False),
        ("transformer.blocks.1.attn1", False),
        ("transformer.blocks.1.attn22", False),
        ("transformer.blocks.37.attn1", True),
        ("transformer.refiner.attn", True),
    ],
)
def test_ignore_patterns(layer, ignored):
    calibration = SkipCalibration.load(grouped(ignore=["blocks.1.attn2", "blocks.3?", "transformer.refiner"]))
    assert calibration.ignores(layer) == ignored
    assert calibration.for_layer(layer) == (None if ignored else (2142.7, 4.28))


def test_each_expert_has_its_own_curve(tmp_path):
    calibration = SkipCalibration.load(save(tmp_path, transformer=older(), transformer_2=grouped()))
    assert calibration.for_layer("transformer.blocks.0.attn2") == (7.93, 8.61)
    assert calibration.for_layer("transformer_2.blocks.0.attn1") == (2142.7, 4.28)
    assert calibration.for_layer("transformer_2.blocks.0.attn2") is None
    assert calibration.for_layer("text_encoder.layers.0.attn") is None
    assert list(SkipCalibration.load(tmp_path / "transformer_2").by_expert) == ["transformer_2"]


@pytest.mark.parametrize("second", [{}, {"transformer_2": {"num_layers": 40}}])
def test_second_expert_never_borrows_the_first_curve(tmp_path, second):
    calibration = SkipCalibration.load(save(tmp_path, transformer=grouped(), **second))
    assert calibration.for_layer("transformer_2.blocks.5.attn1") is None


def test_second_expert_is_read_only_beside_a_calibrated_first(tmp_path):
    assert not SkipCalibration.load(save(tmp_path, transformer={}, transformer_2=grouped()))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_saved_on_windows(tmp_path, encoding):
    data = json.dumps(grouped(), indent=2).replace("\n", "\r\n").encode(encoding)
    assert SkipCalibration.load(save(tmp_path, transformer=data)).for_layer(LAYER) == (2142.7, 4.28)


@pytest.mark.parametrize("expert", ["transformer", "transformer_2"])
@pytest.mark.parametrize(
    ("config", "key"),
    [
        (b'{"sparse_attention_config": {', "sparse_attention_config"),
        (b"\xff\xff\xff", "sparse_attention_config"),
        ([], "top level"),
        ({"sparse_attention_config": {"config_groups": []}}, "sparse_attention_config.config_groups"),
        (grouped(formula="a * target_sparsity + b"), "group_0.threshold_scale_factor.formula"),
        (grouped(a="many"), "coefficients.a"),
        (older(b=math.nan), "prefill.b"),
        (grouped(ignore="blocks.0"), "group_0.ignore"),
    ],
)
def test_malformed_file_names_the_file_and_key(tmp_path, expert, config, key):
    with pytest.raises(ValueError, match=key) as error:
        SkipCalibration.load(save(tmp_path, **{"transformer": grouped(), expert: config}))
    assert str(tmp_path / expert / "config.json") in str(error.value)


def test_missing_or_unreadable_file(tmp_path):
    with pytest.raises(ValueError, match=r"found neither .*transformer.config\.json"):
        SkipCalibration.load(tmp_path)
    (tmp_path / "transformer" / "config.json").mkdir(parents=True)
    with pytest.raises(ValueError, match=r"config\.json: cannot read"):
        SkipCalibration.load(tmp_path)
