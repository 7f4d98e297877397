"""Spreading the tiles of a VAE's decode over the ranks.

diffusers decodes all tiles and then blends them. Its own method runs three times here, with the decoder intercepted:
to list the tiles, to decode this rank's, and to blend everyone's. The first two stop where the blending would start.
"""

import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sp_attn import Layout
from sp_attn.comm.group import Group, GroupLike, GroupRef
from sp_attn.integrations.diffusers.wrapping import Around, SaveGuard
from sp_attn.integrations.step_check import StepCheck, checksum

# How long a rank waits for the others, in seconds. A program that has decoded without them will likely do so again.
_PATIENCE, _PATIENCE_AFTER_A_MISS = 10, 1


# Their decoders return the pixels, and a state for the tile's next frames.
_RETURNING_STATE = ("AutoencoderKLCogVideoX", "AutoencoderKLMochi")
KNOWN_VAES = (
    *("AutoencoderDC", "AutoencoderKL", "AutoencoderKLFlux2", "AutoencoderKLHunyuanImage", "AutoencoderKLQwenImage"),
    *("AutoencoderKLHunyuanVideo", "AutoencoderKLHunyuanVideo15", "AutoencoderKLLTXVideo", "AutoencoderKLLTX2Video"),
    *("AutoencoderKLWan", *_RETURNING_STATE),
)

Tile = list[torch.Size]  # the latents of each call of the decoder: one, or several runs of frames that share a state


class _ReachedBlending(Exception):
    pass


def spread_tiles(vae: Any, group: GroupLike, timeout: float | None) -> None:
    if isinstance(earlier := vars(vae).get("tiled_decode"), Around):
        earlier.remove()
    if hasattr(vae, "tiled_decode"):
        Around(vae, "tiled_decode", _SharedDecode(vae, group, timeout).decode)


class _SharedDecode:
    def __init__(self, vae: Any, group: GroupLike, timeout: float | None) -> None:
        self._save_guard = SaveGuard(group is not None)
        self._vae, self._group = vae, GroupRef(group)
        self._timeout = timeout
        self._patience = _PATIENCE

    @torch.compiler.disable(recursive=False)
    def decode(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            return stock(*args, **kwargs)

        group = self._group.resolve()
        if group.size == 1:
            return run()
        latents = args[0] if args else kwargs["z"]
        meeting = f"sp_attn/decode/{list(latents.shape)}/{checksum(latents)}"
        if reason := self._obstacle(group, meeting):
            warnings.warn(f"this rank decodes all tiles of {type(self._vae).__name__} itself: {reason}", stacklevel=1)
            return run()

        with StepCheck(self._group.group, {"timeout": self._timeout}).step() as fields:
            tiles = self._list_tiles(run)
            owners = _deal([sum(shape.numel() for shape in tile) for tile in tiles], group.size)
            # A rank without a tile decodes the last, which is the smallest, to learn the shapes of all.
            wanted = [index for index, owner in enumerate(owners) if owner == group.rank] or [len(tiles) - 1]
            decoded = self._decode_tiles(run, wanted)
            example = decoded[wanted[0]]
            shapes = [_pixel_shapes(tile, tiles[wanted[0]], example) for tile in tiles]
            if any([x.shape for x in decoded[index]] != shapes[index] for index in wanted):
                raise RuntimeError("the VAE's tiles do not all grow by one factor; call vae.disable_tiling()")
            fields.update({"tiles": tiles, "decoded tiles": shapes, "dtype of the pixels": example[0].dtype})
        if group.rank == 0:  # everyone has left the meeting, and none can start another before the gather
            for key in (f"{meeting}/arrived", f"{meeting}/verdict"):
                group.store().delete_key(key)
        everyones = self._gather(decoded, shapes, owners, example[0])
        return self._intercepted(run, lambda decoder, tile, latents: everyones[tile].pop(0), stop=False)

    def _obstacle(self, group: Group, meeting: str) -> str | None:
        if type(self._vae).__name__ not in KNOWN_VAES:
            return "sp_attn does not know how that class tiles"
        if any(self._vae.config.get("decoder_inject_noise") or ()):
            return "its decoder draws random numbers, tile after tile"
        if torch.is_grad_enabled():
            return "gradients are enabled. Decode under torch.no_grad()."
        together = everyone_comes(group, meeting, self._patience)
        self._patience = _PATIENCE if together else _PATIENCE_AFTER_A_MISS
        return None if together else "not all ranks came to decode the same latents. Decode on all, which is faster."

    def _list_tiles(self, run: Callable[[], Any]) -> list[Tile]:
        tiles: dict[int, Tile] = {}

        def note(decoder: Callable[[], Tensor], tile: int, latents: Tensor) -> Tensor:
            tiles.setdefault(tile, []).append(latents.shape)
            return latents

        self._intercepted(run, note, stop=True)
        return list(tiles.values())

    def _decode_tiles(self, run: Callable[[], Any], wanted: list[int]) -> dict[int, list[Tensor]]:
        decoded: dict[int, list[Tensor]] = {tile: [] for tile in wanted}

        def decode_if_wanted(decoder: Callable[[], Tensor], tile: int, latents: Tensor) -> Tensor:
            if tile in decoded:
                decoded[tile].append(decoder())
            return latents

        self._intercepted(run, decode_if_wanted, stop=True)
        return decoded

    def _gather(
        self, decoded: dict[int, list[Tensor]], shapes: list[list[torch.Size]], owners: list[int], like: Tensor
    ) -> dict[int, list[Tensor]]:
        group = self._group.resolve()
        by_rank = [[tile for tile, owner in enumerate(owners) if owner == rank] for rank in range(group.size)]
        lengths = [sum(shape.numel() for tile in tiles for shape in shapes[tile]) for tiles in by_rank]
        own = torch.cat([like.new_empty(0), *(x.flatten() for tile in by_rank[group.rank] for x in decoded[tile])])
        flat = Layout.from_lengths(lengths, self._group.group).gather(own, dim=0)
        in_order = [tile for tiles in by_rank for tile in tiles]
        pieces = iter(flat.split([shape.numel() for tile in in_order for shape in shapes[tile]]))
        return {tile: [next(pieces).view(shape) for shape in shapes[tile]] for tile in in_order}

    def _intercepted(self, run: Callable[[], Any], stand_in: Callable[..., Tensor], stop: bool) -> Any:
        """Run the VAE's method with `stand_in(the real call, the tile's number, its latents)` for the decoder."""
        returns_state = type(self._vae).__name__ in _RETURNING_STATE
        tile, last_cache = -1, None

        def call(decoder: Callable[..., Any], latents: Tensor, /, *args: Any, **kwargs: Any) -> Any:
            nonlocal tile, last_cache
            # Wan's kind passes one list for all frames of a tile. CogVideoX's passes what the last call returned.
            cache, state = kwargs.get("feat_cache"), {}
            continues = (cache is not None and cache is last_cache) or kwargs.get("conv_cache") is not None
            tile, last_cache = tile + (not continues), cache

            def pixels() -> Tensor:
                nonlocal state
                output = decoder(latents, *args, **kwargs)
                if returns_state:
                    output, state = output
                return output

            output = stand_in(pixels, tile, latents)
            return (output, state) if returns_state else output

        with ExitStack() as stack, suppress(_ReachedBlending):
            stack.callback(Around(self._vae.decoder, "forward", call).remove)
            for blender in ("blend_v", "blend_h") if stop else ():
                stack.callback(Around(self._vae, blender, _stop).remove)
            return run()
        return None


def everyone_comes(group: Group, meeting: str, patience: float) -> bool:
    """Programs may decode on one rank only, so this must not need the others. The first verdict written stands."""
    store, verdict = group.store(), f"{meeting}/verdict"
    if store.add(f"{meeting}/arrived", 1) == group.size:
        return store.compare_set(verdict, "", "together") == b"together"
    with suppress(dist.DistError):
        store.wait([verdict], timedelta(seconds=patience))
    return store.compare_set(verdict, "", "alone") == b"together"


def _stop(*_: Any, **__: Any) -> None:
    raise _ReachedBlending


def _deal(costs: list[int], ranks: int) -> list[int]:
    """Each tile's rank. The costliest go first, each to the rank that has least so far."""
    owners, loads = [0] * len(costs), [0] * ranks
    for tile in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        owners[tile] = loads.index(min(loads))
        loads[owners[tile]] += costs[tile]
    return owners


def _pixel_shapes(tile: Tile, known: Tile, known_pixels: list[Tensor]) -> list[torch.Size]:
    """Tiles differ in height and width only, and all grow by the same factors."""
    shapes = []
    for latents, known_latents, pixels in zip(tile, known, known_pixels, strict=True):
        area = [latents[dim] * pixels.shape[dim] // known_latents[dim] for dim in (-2, -1)]
        shapes.append(torch.Size([*pixels.shape[:-2], *area]))
    return shapes
