"""yunchang and PyTorch's ring attention as contenders. All use of their internals is here."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.replay import kernels
from benchmarks.replay.contenders import Contender, Seat
from sp_attn import Links, UnsupportedError
from sp_attn.bench.variants import run_step
from sp_attn.bench.workloads import Workload

_ROTATIONS = {"allgather": "ALL_GATHER", "alltoall": "ALL_TO_ALL"}


def peer_contenders(workload: Workload, world_size: int) -> list[Contender]:
    degrees = [degree for degree in range(world_size, 0, -1) if world_size % degree == 0]
    yunchang = [
        Contender(f"yunchang/u{degree}r{world_size // degree}", partial(_yunchang_seat, workload, degree))
        for degree in degrees
    ]
    pytorch = [Contender(f"torch/{name}", partial(_torch_seat, workload, name)) for name in _ROTATIONS]
    return yunchang + pytorch


def _ring_positions(workload: Workload, ulysses_degree: int) -> Tensor:
    """This rank's tokens: zigzag over the ring when causal, then cut among the Ulysses ranks."""
    if not workload.has_dense_mask:
        raise UnsupportedError("its layer has no packed documents, and no window across a ring")
    world_size = dist.get_world_size()
    ring_degree = world_size // ulysses_degree
    ring_rank, ulysses_rank = divmod(dist.get_rank(), ulysses_degree)
    zigzag = workload.causal and ring_degree > 1
    for pieces in (world_size, 2 * ring_degree if zigzag else 1):
        if workload.tokens % pieces:
            raise UnsupportedError(f"{workload.tokens:,} tokens are not a multiple of {pieces}")
    positions = torch.arange(workload.tokens)
    if zigzag:
        held = positions.view(2 * ring_degree, -1)[[ring_rank, -1 - ring_rank]]
    else:
        held = positions.view(ring_degree, -1)[ring_rank]
    return held.view(ulysses_degree, -1)[ulysses_rank]


def _yunchang_seat(workload: Workload, ulysses_degree: int, _links: Links) -> Seat:
    positions = _ring_positions(workload, ulysses_degree)
    if workload.kv_heads % ulysses_degree:
        raise UnsupportedError(f"{workload.kv_heads} KV heads are not a multiple of {ulysses_degree}")
    try:
        import yunchang
    except ModuleNotFoundError as error:
        raise UnsupportedError(f"{error}: pip install --no-deps yunchang==0.6.4") from error

    # Its own FA3 path ignores `causal`, so the faster kernels go where it calls FA2.
    yunchang.kernels.flash_attn_forward = _yunchang_forward
    yunchang.kernels.flash_attn_backward = _yunchang_backward
    # TorchScript stops fusing the merge after a dozen kinds of input: let each workload start afresh.
    yunchang.ring.utils._update_out_and_lse._debug_flush_compilation_cache()

    world_size = dist.get_world_size()
    ring_degree = world_size // ulysses_degree
    yunchang.set_seq_parallel_pg(ulysses_degree, ring_degree, dist.get_rank(), world_size)
    ring_kind = "zigzag" if workload.causal and ring_degree > 1 else "basic"
    layer = yunchang.LongContextAttention(ring_impl_type=ring_kind)
    return Seat(partial(run_step, partial(layer, causal=workload.causal)), positions)


def _yunchang_forward(
    q: Tensor, k: Tensor, v: Tensor, *_defaults: Any, causal: bool, **_more_defaults: Any
) -> tuple[Tensor, Tensor]:
    return kernels.fa3_forward(q, k, v, causal)


def _yunchang_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    _dropout: float,
    _scale: float,
    causal: bool,
    *_defaults: Any,
    **_more_defaults: Any,
) -> None:
    """FA2 writes into yunchang's buffers, cuDNN into its own: swap those in, to charge it no extra copy."""
    buffers = [x if x._base is None or x._base.shape != x.shape else x._base for x in (dq, dk, dv)]
    for buffer in buffers:
        if buffer._base is None:
            buffer.data = buffer.new_empty(0)
    gradients = kernels.cudnn_backward_tokens_first(dout, q, k, v, out, lse, causal)
    for buffer, gradient in zip(buffers, gradients, strict=True):
        if buffer._base is None:
            buffer.data = gradient.contiguous()
        else:  # half of a buffer, in a zigzag step
            buffer.copy_(gradient)


def _torch_seat(workload: Workload, rotation: str, _links: Links) -> Seat:
    positions = _ring_positions(workload, ulysses_degree=1)
    from torch.distributed.tensor.experimental._context_parallel import _attention as ring

    group = dist.new_group()
    method = ring._RotateMethod[_ROTATIONS[rotation]]
    causal = workload.causal

    def step(*inputs: Tensor) -> tuple[Tensor, ...]:
        # The loops behind `context_parallel`, without the host time of its DTensor dispatch.
        ring._cp_options.enable_load_balance = causal
        ring._cp_options.rotate_method = method
        q, k, v, *dout = (x.transpose(1, 2) for x in inputs)
        forward: Any = kernels.cudnn_forward
        backward: Any = kernels.cudnn_backward
        out, lse = ring._templated_ring_attention(group, 2, forward, q, k, v, causal)
        gradients: tuple[Tensor, ...] = ()
        if dout:
            gradients = ring._templated_ring_attention_backward(
                group, 2, backward, dout[0], "grad_out", q, k, v, out, lse, causal
            )
        return tuple(x.transpose(1, 2) for x in (out, *gradients))

    return Seat(step, positions, heads_first=True)
