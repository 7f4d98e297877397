"""Measuring the links inside and between nodes with the all-to-all that sp_attn uses."""

import os
import statistics
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from sp_attn import Link, Links
from sp_attn.bench.instruments import MIB, Call, describe_machine
from sp_attn.bench.timing import largest, sample_in_turns
from sp_attn.links import PROFILE_VERSION

_SMALL_BYTES_PER_PEER = 256
_LARGE_BYTES = (32 * MIB, 128 * MIB, 512 * MIB)  # per rank; the first that takes twice a small one's time is used
_WITHOUT_PEERS = {"intra": "each node has one rank", "inter": "all ranks are on one node"}


class CannotMeasure(Exception):
    """Raised on all ranks alike."""


def measure_links(
    device: torch.device, rounds: int, caveat: str | None, progress: Callable[[str], None]
) -> dict[str, Any]:
    """The profile that `Links.load` reads. Collective. `caveat` says why the timings are not a cluster's."""
    rank, size, per_node = dist.get_rank(), dist.get_world_size(), _ranks_per_node(device)
    node = {peer for peer in range(size) if peer // per_node == rank // per_node}
    notes = [f"{caveat} These figures are not representative."] if caveat else []
    profile: dict[str, Any] = {"version": PROFILE_VERSION, "ranks_per_node": per_node}
    for name, peers in (("intra", node - {rank}), ("inter", set(range(size)) - node)):
        link = _measure(name, peers, device, rounds, progress) if peers else getattr(Links(), name)
        profile[name] = asdict(link) | {"measured": bool(peers)}
        if not peers:
            notes.append(f"{name} is the default, not measured: {_WITHOUT_PEERS[name]}.")
    return profile | describe_machine(device) | {"world_size": size, "representative": not caveat, "notes": notes}


def profile_lines(profile: dict[str, Any]) -> list[str]:
    links = [f"{name}: {Link(profile[name]['latency'], profile[name]['bandwidth'])}" for name in ("intra", "inter")]
    return [f"{profile['ranks_per_node']} rank(s) per node", *links, *profile["notes"]]


def fit_link(small_bytes: int, small_seconds: float, large_bytes: int, large_seconds: float) -> Link:
    """The line through two messages' times."""
    bandwidth = (large_bytes - small_bytes) / (large_seconds - small_seconds)
    return Link(max(small_seconds - small_bytes / bandwidth, 0.0), bandwidth)


def _ranks_per_node(device: torch.device) -> int:
    here = int(os.environ.get("LOCAL_WORLD_SIZE", "0"))
    fewest, most = -int(largest(-here, device)), int(largest(here, device))
    if not fewest:
        raise CannotMeasure("LOCAL_WORLD_SIZE is not set; launch with torchrun, or set it to the ranks per node")
    if fewest != most:
        raise CannotMeasure(f"nodes run from {fewest} to {most} ranks; give every node the same --nproc-per-node")
    return most


def _measure(name: str, peers: set[int], device: torch.device, rounds: int, progress: Callable[[str], None]) -> Link:
    """All ranks exchange with their peers at once, so links that ranks share are shared here too."""
    for total in _LARGE_BYTES:
        per_peer = {"small": _SMALL_BYTES_PER_PEER, "large": total // len(peers) // 256 * 256}  # aligned, as rows are
        calls = {label: _exchange(peers, length, device) for label, length in per_peer.items()}
        samples = sample_in_turns(name, calls, rounds, device, progress)
        small, large = (statistics.median(samples[label]) / 1e3 for label in per_peer)
        if large >= 2 * small:
            return fit_link(per_peer["small"] * len(peers), small, per_peer["large"] * len(peers), large)
    raise CannotMeasure(
        f"{name}: {total // MIB} MiB took {large * 1e3:.3f} ms and a tiny message {small * 1e3:.3f} ms, too close to "
        "tell bandwidth from latency; measure on idle machines, or raise --rounds"
    )


def _exchange(peers: set[int], bytes_per_peer: int, device: torch.device) -> Call:
    splits = [bytes_per_peer * (rank in peers) for rank in range(dist.get_world_size())]
    sent = torch.ones(sum(splits), dtype=torch.uint8, device=device)
    return partial(dist.all_to_all_single, torch.empty_like(sent), sent, splits, splits)
