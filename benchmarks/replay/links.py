"""The modelled links, and what a message costs on them."""

from collections.abc import Iterable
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


class Charge(NamedTuple):
    seconds: float
    bytes_sent: int
    bytes_received: int


def charge(links: Links, rank: int, traffic: Iterable[tuple[int, int, int]]) -> Charge:
    """The cost to `rank` of one message, given as (peer, bytes sent, bytes received) in global ranks.

    Links are full duplex, different links work side by side, and a rank's bytes for itself are free.
    """
    node = rank // links.ranks_per_node
    one_link = links.intra == links.inter
    sent, received = [0, 0], [0, 0]  # inside the node, between nodes
    for peer, to_peer, from_peer in traffic:
        if peer != rank:
            remote = not one_link and peer // links.ranks_per_node != node
            sent[remote] += to_peer
            received[remote] += from_peer
    seconds = links.intra.latency + max(sent[0], received[0]) / links.intra.bandwidth
    if remote_bytes := max(sent[1], received[1]):
        seconds = max(seconds, links.inter.latency + remote_bytes / links.inter.bandwidth)
    return Charge(seconds, sum(sent), sum(received))
