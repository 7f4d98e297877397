"""Video sparse attention for Wan: the grid of a forward's latents, and the checkpoint's gate projections."""

import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sp_attn import VideoSparse
from sp_attn.features.skip_softmax.calibration import EXPERTS
from sp_attn.integrations.diffusers import internals

PROJECTION = "to_gate_compress"
_GATE_WEIGHTS = re.compile(rf"blocks\.\d+(\.attn1)?\.{PROJECTION}\.(weight|bias)")
_FINGERPRINT = "patch_embedding.bias"
_REMEDY = f"Load the model from the folder that holds its weights, or give each block a linear layer {PROJECTION}."


def on_grid(sparse: VideoSparse, latents: Tensor, patch_size: tuple[int, int, int]) -> VideoSparse:
    """`latents` are [batch, channels, frames, height, width]."""
    frames, height, width = (length // patch for length, patch in zip(latents.shape[2:], patch_size, strict=True))
    grid = frames, height, width
    if sparse.grid is not None and tuple(sparse.grid) != grid:
        raise ValueError(
            f"sparse has grid={sparse.grid}, but these latents make a grid of {grid}; pass grid=None to follow them"
        )
    return replace(sparse, grid=grid)


def missing_projections(model: Any, layers: list[str]) -> dict[str, nn.Linear]:
    """Those of the checkpoint, by the name of their owner. diffusers drops them when it loads a model."""
    owned = {name for name, module in model.named_modules() if PROJECTION in dict(module.named_children())}
    projections = {} if owned else _projections(model)
    owners = {*map(internals.plain_name, owned), *projections}
    lacking = [layer for layer in layers if not owners & {layer, _block_of(layer)}]
    if owners and lacking:
        raise ValueError(f"some layers have a {PROJECTION}, but not {', '.join(lacking)}; give one to all or to none")
    return projections


def gate_owner(model: nn.Module, layer: str) -> nn.Module | None:
    places = (model.get_submodule(name) for name in (layer, _block_of(layer)))
    return next((module for module in places if hasattr(module, PROJECTION)), None)


def _block_of(layer: str) -> str:
    return layer.rpartition(".")[0]


def _projections(model: Any) -> dict[str, nn.Linear]:
    source = internals.checkpoint_of(model)
    if source is None:
        warnings.warn(
            "this model was not loaded by from_pretrained, so the gate projections of its checkpoint, if it has any, "
            f"cannot be found, and video sparse attention runs with a gate of 0. {_REMEDY}",
            stacklevel=2,
        )
        return {}
    weights = _gate_weights(model, source)
    projections = {}
    for owner in {key.partition(f".{PROJECTION}.")[0] for key in weights}:
        state = {
            kind: weights[key] for kind in ("weight", "bias") if (key := f"{owner}.{PROJECTION}.{kind}") in weights
        }
        width = model.config.num_attention_heads * model.config.attention_head_dim
        projection = nn.Linear(width, width, bias="bias" in state, device="meta")
        projection.load_state_dict(state, assign=True)
        trainable = all(p.requires_grad for p in model.get_submodule(owner).parameters())
        projections[owner] = projection.to(model.device, model.dtype).requires_grad_(trainable)
    return projections


def _gate_weights(model: Any, source: str) -> dict[str, Tensor]:
    """A model remembers neither its subfolder nor its revision, so its files are recognised by a small weight."""
    root = _local_folder(source)
    folders = [] if root is None else [root, *sorted(root.glob("*/"))]
    indexes = {folder: index for folder in folders if _FINGERPRINT in (index := _index(folder))}
    if not indexes:
        raise ValueError(
            "video sparse attention looks for gate projections in the model's checkpoint, but found no safetensors "
            f"weights at {source!r}. {_REMEDY}"
        )
    gates = {folder: list(filter(_GATE_WEIGHTS.fullmatch, index)) for folder, index in indexes.items()}
    if not any(gates.values()):
        return {}
    own = [folder for folder, index in indexes.items() if _is_of(model, _read(index, _FINGERPRINT))]
    if len(own) != 1 and root not in own:
        raise ValueError(
            f"cannot tell which gate projections at {source!r} are this model's: its {_FINGERPRINT} is found in "
            f"{' and '.join(map(str, own)) or 'none of the files'}. {_REMEDY}"
        )
    return {name: _read(indexes[own[0]], name) for name in gates[own[0]]}


def _is_of(model: Any, stored: Tensor) -> bool:
    """Up to the rounding of a cast to 16 bits."""
    own = model.patch_embedding.bias.detach().float().cpu()
    return stored.shape == own.shape and torch.allclose(stored.float(), own, rtol=2**-7, atol=1e-7)


def _local_folder(source: str) -> Path | None:
    if Path(source).is_dir():
        return Path(source)
    from huggingface_hub import try_to_load_from_cache

    for folder in (".", *EXPERTS):
        try:
            config = try_to_load_from_cache(source, str(Path(folder, "config.json")))
        except ValueError:  # not a model id
            return None
        if isinstance(config, str):
            return Path(config).parents[len(Path(folder).parts)]
    return None


def _index(folder: Path) -> dict[str, Path]:
    """The file of each weight. A variant such as fp16 has the longer name, and gives way to the plain file."""
    from safetensors import safe_open

    index = {}
    for path in sorted(folder.glob("diffusion_pytorch_model*.safetensors"), key=lambda path: -len(path.name)):
        with safe_open(path, "pt") as file:
            index.update(dict.fromkeys(file.keys(), path))
    return index


def _read(index: dict[str, Path], name: str) -> Tensor:
    from safetensors import safe_open

    with safe_open(index[name], "pt") as file:
        return file.get_tensor(name)
