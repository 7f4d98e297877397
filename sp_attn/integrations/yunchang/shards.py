"""yunchang's functions that cut a rank's shard out of a whole tensor."""

from collections.abc import Callable

from torch import Tensor

from sp_attn.integrations.ring_flash_attn.stripes import striped_positions
from sp_attn.integrations.yunchang.kernels import LIBRARY_RINGS
from sp_attn.integrations.yunchang.ranks import current_grid, layout_on
from sp_attn.support.checks import integer


def basic_extract_local(
    value: Tensor, rank: int, world_size: int, rd: int | None = None, ud: int | None = None, dim: int = 1
) -> Tensor:
    """Chunk number `rank`, as a detached copy."""
    _check_seat(rank, world_size, rd, ud)
    length = _shard_length(value, dim, world_size)
    return value.detach().narrow(dim, rank * length, length).clone()


def zigzag_extract_local(value: Tensor, rank: int, world_size: int, rd: int, ud: int, dim: int = 1) -> Tensor:
    """This rank's shard, through which gradients flow. `rank` counts in the world or among one sequence's ranks."""
    grid = current_grid()
    seat = grid.seats[grid.group.resolve().rank]
    if (rank % grid.size, world_size, rd, ud) != (seat, grid.size, grid.ring, grid.ulysses):
        raise ValueError(
            f"after set_seq_parallel_pg, this rank must pass rank={seat}, world_size={grid.size}, rd={grid.ring} and "
            f"ud={grid.ulysses}; got {rank}, {world_size}, {rd} and {ud}"
        )
    return layout_on(grid, True, _shard_length(value, dim, world_size)).shard(value, dim)


def stripe_extract_local(value: Tensor, rank: int, world_size: int, rd: int, ud: int, dim: int = 1) -> Tensor:
    """Piece number `rank` of `rd` stripes joined, through which gradients flow."""
    _check_seat(rank, world_size, rd, ud)
    length = _shard_length(value, dim, world_size) * world_size
    return value.index_select(dim, striped_positions(length, rd, world_size)[rank].to(value.device))


def _check_seat(rank: int, world_size: int, rd: int | None, ud: int | None) -> None:
    if integer("rank", rank, 0) >= integer("world_size", world_size, 1):
        raise ValueError(f"rank={rank} must be below world_size={world_size}; count only the ranks of one sequence")
    if rd is not None and ud is not None and rd * ud != world_size:
        raise ValueError(f"world_size={world_size} must be rd x ud = {rd} x {ud}; count only the ranks of one sequence")


def _shard_length(value: Tensor, dim: int, world_size: int) -> int:
    if value.shape[dim] % world_size:
        raise ValueError(
            f"yunchang's shards are of one length, but {world_size} ranks do not divide {value.shape[dim]} tokens. "
            "sp_attn.SPAttention with Layout.contiguous or Layout.zigzag takes any length."
        )
    return value.shape[dim] // world_size


EXTRACT_FUNC_DICT: dict[str, Callable[..., Tensor]] = {
    "basic": basic_extract_local,
    "zigzag": zigzag_extract_local,
    "strip": stripe_extract_local,
    **dict.fromkeys(LIBRARY_RINGS, basic_extract_local),
}
