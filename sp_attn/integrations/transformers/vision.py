"""Dealing images and frames among the ranks. Each runs the vision tower on its own, and all get the features."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sp_attn import Layout
from sp_attn.comm.group import GroupRef
from sp_attn.integrations.comparison import tensors_in
from sp_attn.integrations.transformers.current import Trial, current, running
from sp_attn.integrations.transformers.forward import ModelCall
from sp_attn.integrations.transformers.generation import settle
from sp_attn.integrations.transformers.inputs import HEAD_ARGUMENTS, Inputs, by_name
from sp_attn.integrations.transformers.parts import modules_outside
from sp_attn.integrations.transformers.state import state_of

# The model types that take each image and frame alone. Those that can have any tower list the ones that do so too.
_SEPARATE_FRAMES: dict[str, tuple[str, ...] | None] = {
    "llava": ("clip_vision_model", "siglip_vision_model"),
    "gemma3": ("siglip_vision_model",),
    "gemma4": ("gemma4_vision",),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")),
}
_ENCODERS = ("get_image_features", "get_video_features")
# Their layers and wrappers leave those towers' frames apart.
_KNOWN_PACKAGES = ("transformers", "torch", "peft", "kernels", "liger_kernel")
_PIXELS = ("pixel_values", "pixel_values_videos")
_BESIDE_PIXELS = ("image_position_ids", "video_position_ids")  # with a row for each of theirs
_GRIDS = ("image_grid_thw", "video_grid_thw")  # [items, frames | height | width], in rows of the pixels
_FRAME_COUNTS = "num_frames_per_video"
_OF_THE_TEXT = (*HEAD_ARGUMENTS, "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")  # models hand them on, unread
_UNDERSTOOD = {*_PIXELS, *_BESIDE_PIXELS, *_GRIDS, _FRAME_COUNTS, *_OF_THE_TEXT}


class _Share(NamedTuple):
    """A rank's run of frames. An item is a video, or an image, which has one frame."""

    frames: list[int]  # of each item
    rows: slice  # of the pixels

    @property
    def items(self) -> list[int]:
        return [item for item, count in enumerate(self.frames) if count]


def encoders_of(model: Any, decoder: nn.Module) -> Iterator[tuple[Any, str]]:
    """The module around the decoder with the names of its methods that turn pixels into features, if we deal those."""
    for owner in model.modules():
        kind = getattr(getattr(owner, "config", None), "model_type", None)
        if kind not in _SEPARATE_FRAMES or decoder not in owner.children():
            continue
        towers = _SEPARATE_FRAMES[kind]
        if towers is None or getattr(owner.config.vision_config, "model_type", None) in towers:
            yield from ((owner, name) for name in _ENCODERS if hasattr(owner, name))


@torch.compiler.disable
def encode_in_shares(owner: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Collective inside a forward or generate(). A call of the user's own runs whole, as one rank may make it."""
    state, call = owner._sp_attn_state, current()
    ranks = state.group.resolve()
    is_collective = isinstance(call, ModelCall) or (call is None and state.generation is not None)
    if not is_collective or ranks.size == 1:
        return stock(*args, **kwargs)
    if (stranger := next(_with_unknown_code(owner, stock), None)) is not None:
        warnings.warn(
            f"{type(stranger).__name__} has code of its own, which may mix images or frames, so every rank encodes "
            "all of them. That is exact, but saves nothing in the vision tower.",
            stacklevel=1,
        )
        return stock(*args, **kwargs)
    inputs = by_name(stock, args, kwargs)
    if not _can_be_dealt(owner, inputs):
        return stock(**inputs)

    with _told_to_all_ranks(call), state.check.step() as fields:
        fields.update({name: inputs[name] for name in inputs.keys() & _UNDERSTOOD - {*_OF_THE_TEXT}})
        shares = _dealt(inputs, ranks.size)
        share = shares[ranks.rank]
        # A rank without a frame runs another's and keeps nothing, since DDP and FSDP wait for the tower on all ranks.
        stand_in = next(each for each in shares if each.items)
        with running(Trial()):  # a video's method may call the images'
            outputs = stock(**_cut(inputs, share if share.items else stand_in))

    whole = type(outputs)()  # without the tower's hidden states, which would be this rank's alone
    whole.pooler_output = _gathered(outputs.pooler_output, share, state.group)
    if (layers := outputs.get("deepstack_features")) is not None:
        whole.deepstack_features = [_gathered(x, share, state.group) for x in layers]
    return whole


def _can_be_dealt(owner: Any, inputs: Inputs) -> bool:
    """Not with tables that were computed for all frames, or if more than the features is asked for."""
    has_tables = any(tensors_in(inputs[name]) for name in inputs.keys() - _UNDERSTOOD)
    asks_for_more = inputs.get("output_hidden_states") or inputs.get("output_attentions")
    has_names = owner.config.return_dict if inputs.get("return_dict") is None else inputs["return_dict"]
    has_pixels = any(isinstance(inputs.get(name), Tensor) and inputs[name].numel() for name in _PIXELS)
    return has_pixels and has_names and not (has_tables or asks_for_more or inputs.get("image_sizes") is not None)


def _with_unknown_code(owner: Any, stock: Callable[..., Any]) -> Iterator[nn.Module]:
    """The probe runs on text alone. A linear layer of any making, such as a quantized one, takes each row alone."""
    decoder = next(child for child in owner.children() if any(map(state_of, child.modules())))
    code = [(owner, stock), *((owner, getattr(owner, name)) for name in _ENCODERS if hasattr(owner, name))]
    code += [(x, x.forward) for x in modules_outside(owner, decoder) if x is not decoder]
    for module, function in code:
        package = (getattr(function, "__module__", None) or "").partition(".")[0]
        if package not in _KNOWN_PACKAGES and not hasattr(module, "in_features"):
            yield module


@contextmanager
def _told_to_all_ranks(call: ModelCall | None) -> Iterator[None]:
    """An error from the ranks' check needs no second report."""
    try:
        yield
    except Exception as error:
        settle(error)
        if call is not None:
            call.has_begun = True
        raise


def _first_of(inputs: Inputs, names: Sequence[str]) -> Any:
    return next((inputs[name] for name in names if inputs.get(name) is not None), None)


def _dealt(inputs: Inputs, ranks: int) -> list[_Share]:
    """Consecutive frames, with about as many rows for each rank."""
    rows = len(_first_of(inputs, _PIXELS))
    if (grid := _first_of(inputs, _GRIDS)) is not None:
        items = enumerate(grid.tolist())
        frames = [(item, height * width) for item, (count, height, width) in items for _ in range(count)]
    elif inputs.get(_FRAME_COUNTS) is not None:
        frames = [(item, 1) for item, count in enumerate(inputs[_FRAME_COUNTS].tolist()) for _ in range(count)]
    else:
        frames = [(item, 1) for item in range(rows)]
    if (described := sum(size for _, size in frames)) != rows:
        raise ValueError(
            f"the pixel values have {rows} rows, but their grid or counts of frames describe {described}. Pass all "
            "that the processor returned, for the whole batch."
        )

    counts = [[0] * (frames[-1][0] + 1) for _ in range(ranks)]
    sizes, start = [0] * ranks, 0
    for item, size in frames:
        rank = (start + size // 2) * ranks // rows
        counts[rank][item] += 1
        sizes[rank] += size
        start += size
    stops = accumulate(sizes)
    return [_Share(own, slice(stop - size, stop)) for own, size, stop in zip(counts, sizes, stops, strict=True)]


def _cut(inputs: Inputs, share: _Share) -> Inputs:
    local = dict(inputs)
    frames = [share.frames[item] for item in share.items]
    for name, x in inputs.items():
        if x is None:
            continue
        if name in (*_PIXELS, *_BESIDE_PIXELS):
            local[name] = x[share.rows]
        elif name in _GRIDS:
            local[name] = torch.cat([x.new_tensor(frames).unsqueeze(1), x[share.items, 1:]], dim=1)
        elif name == _FRAME_COUNTS:
            local[name] = x.new_tensor(frames)
    return local


def _gathered(features: Tensor | Sequence[Tensor], share: _Share, group: GroupRef) -> Tensor | tuple[Tensor, ...]:
    """All ranks' features, in the form of this rank's: one tensor, or one for each item."""
    is_one_tensor = isinstance(features, Tensor)
    rows = features if isinstance(features, Tensor) else torch.cat(list(features))
    lengths = torch.zeros(1, len(share.frames), dtype=torch.int64, device="cpu")
    if not share.items:
        rows = rows[:0]
    elif is_one_tensor:
        lengths[0, 0] = len(rows)
    else:
        lengths[0, share.items] = lengths.new_tensor([len(x) for x in features])
    everyone = Layout.contiguous(group.resolve().size, group.group)
    lengths = everyone.gather(lengths.to(rows.device), dim=0).cpu()  # [ranks, items]
    whole = Layout.from_lengths(lengths.sum(1), group.group).gather(rows, dim=0)
    return whole if is_one_tensor else whole.split(lengths.sum(0).tolist())
