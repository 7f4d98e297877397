"""The modelled links, and what a message costs on them: time, and SMs."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sp_attn import Link, Links

NODE_SIZE = 8
NVLINK = Link(latency=15e-6, bandwidth=300e9)
INFINIBAND = Link(latency=25e-6, bandwidth=45e9)
LINKS = {
    "nvlink": Links(intra=NVLINK, inter=NVLINK, ranks_per_node=NODE_SIZE),
    "ib": Links(intra=INFINIBAND, inter=INFINIBAND, ranks_per_node=NODE_SIZE),
    "nvlink+ib": Links(intra=NVLINK, inter=INFINIBAND, ranks_per_node=NODE_SIZE),
}

# NCCL divides a message among channels, each of which is one thread block on an SM of its own.
MOST_CHANNELS = 32
CHANNEL_BANDWIDTH = 25e9
_CHANNELS_PER_NETWORK_PEER = 2
_LEAST_CHANNEL_BYTES = 64 * 2**10
_MOST_NVLINK_CHANNEL_BYTES = 16 * 2**20


class PeerBytes(NamedTuple):
    """One peer's part of a message."""

    peer: int  # a global rank
    sent: int
    received: int


class Charge(NamedTuple):
    """What one message costs a rank that has the SMs for it. Bytes are those to and from other ranks."""

    seconds: float
    bytes_sent: int = 0
    bytes_received: int = 0
    latency: float = 0.0  # the part of `seconds` in which no bytes move
    channels: int = 1
    between_nodes: bool = False  # its group spans nodes that a link of their own joins

    @property
    def channel_seconds(self) -> float:
        """How long a channel takes to move its share when it does not have to share the link."""
        share = max(self.bytes_sent, self.bytes_received) / self.channels
        return min(share / CHANNEL_BANDWIDTH, self.seconds - self.latency)


def charge(links: Links, rank: int, group: Sequence[int], traffic: Sequence[PeerBytes]) -> Charge:
    """The cost to `rank` of one message in a group of these global ranks.

    Links are full duplex, different links work side by side, and a rank's bytes for itself take no time.
    """

    def link_to(peer: int) -> Link:
        same_node = peer // links.ranks_per_node == rank // links.ranks_per_node
        return links.intra if same_node else links.inter

    remote = [part for part in traffic if part.peer != rank]
    seconds = latency = links.intra.latency
    for link in (links.intra, links.inter):
        size = _busier_direction([part for part in remote if link_to(part.peer) == link])
        link_seconds = link.latency + size / link.bandwidth
        if size and link_seconds > seconds:
            seconds, latency = link_seconds, link.latency

    group_links = {link_to(peer) for peer in group}
    over_network = INFINIBAND in group_links
    channels = max(
        _nccl_channels([part.sent for part in traffic], len(group), over_network),
        _nccl_channels([part.received for part in traffic], len(group), over_network),
        _channels_to_keep_pace(_busier_direction(remote), seconds - latency),
    )
    return Charge(
        seconds=seconds,
        bytes_sent=sum(part.sent for part in remote),
        bytes_received=sum(part.received for part in remote),
        latency=latency,
        channels=min(channels, MOST_CHANNELS),
        between_nodes=len(group_links) > 1,
    )


def _busier_direction(traffic: Sequence[PeerBytes]) -> int:
    return max(sum(part.sent for part in traffic), sum(part.received for part in traffic))


def _nccl_channels(sizes: Iterable[int], group_size: int, over_network: bool) -> int:
    """The channels that NCCL gives sends, or receives, of these sizes. A rank's copy to itself takes some too."""
    per_peer = _CHANNELS_PER_NETWORK_PEER if over_network else MOST_CHANNELS
    while per_peer > 1 and per_peer * group_size > MOST_CHANNELS:
        per_peer //= 2
    total = 0
    for size in sizes:
        channels = min(per_peer, math.ceil(size / _LEAST_CHANNEL_BYTES))
        while not over_network and size > channels * _MOST_NVLINK_CHANNEL_BYTES:
            channels *= 2
        total += channels
    return total


def _channels_to_keep_pace(size: int, seconds: float) -> int:
    """NCCL may give a lone peer too few channels to fill the link. Replay keeps the link's pace, and takes more."""
    if not size:
        return 1
    to_fill_link = math.ceil(round(size / seconds / CHANNEL_BANDWIDTH, 3))
    return min(to_fill_link, math.ceil(size / _LEAST_CHANNEL_BYTES))
