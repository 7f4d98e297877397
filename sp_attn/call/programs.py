"""From a request to a program, through a bounded cache that all modules share."""

from functools import lru_cache, partial
from typing import NamedTuple

from sp_attn.backends.base import KernelParams
from sp_attn.call.compatibility import Trait, conflict
from sp_attn.call.request import Request, traits
from sp_attn.features.video_sparse.raster import RasterKernel
from sp_attn.plan.build import build_decode_plan, build_plan
from sp_attn.plan.choose import Candidate, rank_schedules, strategies
from sp_attn.plan.cost import CPU, GPU, Sizes
from sp_attn.plan.geometry.mask import fitted_mask
from sp_attn.plan.geometry.ranges import count
from sp_attn.plan.model import Problem
from sp_attn.runtime import capture
from sp_attn.runtime.program import Program, Sparse
from sp_attn.support.limits import Limit

_CLEARLY_LESS = 0.85  # the estimates of memory are rough
_SMALLER_CALL = "use more ranks, a smaller batch or fewer tokens."
_DECODE_ADVICE = f"sp_attn ran out of memory in a call that moves no K/V. No strategy would need less; {_SMALLER_CALL}"


class Prepared(NamedTuple):
    program: Program
    problem: Problem
    chosen: Candidate


@lru_cache(maxsize=128)
def prepare(request: Request, rank: int) -> Prepared:
    form, options = request.form, request.form.options
    capture.refuse_new_program(form.device)
    problem, params = problem_of(request), _kernel_params(request)
    size = problem.queries.size
    chosen = compare(request, problem, _choices(request, size))[0]
    sparse = None
    if options.sparse:
        use_triton = request.selection.forward.backend.name == "triton"
        sparse = Sparse(RasterKernel(options.sparse, params.scale, form.device, use_triton), form.has_gate)
    plan, advice = build_plan(problem, chosen.schedule, rank), partial(_memory_advice, request, problem, chosen)
    return Prepared(Program(plan, request.selection, params, size, advice, sparse), problem, chosen)


@lru_cache(maxsize=8)  # every step has new lengths, which a model's layers share
def prepare_decode(request: Request, rank: int) -> Program:
    problem = problem_of(request)
    plan = build_decode_plan(problem, rank)
    return Program(plan, request.selection, _kernel_params(request), problem.queries.size, lambda: _DECODE_ADVICE)


@lru_cache(maxsize=8)
def keeps_kv_home(request: Request) -> bool:
    """Whether a call with a cache takes its queries to the keys: replicated ones always, few under `auto`."""
    form, problem = request.form, problem_of(request)
    queries = problem.queries
    if not form.has_cache or queries.size == 1:
        return False
    if not queries.is_sharded:
        return True
    seen = count(problem.mask.seen_by(((0, queries.length),)))
    # Bytes on each rank, against those of Ulysses: all queries and their fp32 results, or a part of the K/V.
    query_bytes = queries.length * form.heads * (form.head_dim * form.dtype.itemsize + form.value_dim * 4)
    kv_bytes = seen * form.kv_heads * (form.head_dim + form.value_dim) * form.dtype.itemsize / queries.size
    return form.options.strategy == "auto" and query_bytes < kv_bytes


def _kernel_params(request: Request) -> KernelParams:
    assert request.keys is not None
    form, options, keys = request.form, request.form.options, request.keys.length
    factor = options.skip_softmax.factor(keys) if options.skip_softmax and form.skipping else None
    return KernelParams(
        *(form.device, form.dtype, request.batch, form.heads, form.kv_heads, form.head_dim, form.value_dim),
        scale=options.softmax_scale or form.head_dim**-0.5,
        softcap=options.softcap,
        deterministic=options.deterministic,
        skip_threshold=None if factor is None else factor / max(keys, 1),
    )


def _memory_advice(request: Request, problem: Problem, chosen: Candidate) -> str:
    size, needed = problem.queries.size, chosen.estimate.peak_bytes
    others = [] if size == 1 or ring_refusal(request, size) else compare(request, problem, strategies(size))
    smaller = sorted(
        (other for other in others if other.estimate.peak_bytes < _CLEARLY_LESS * needed),
        key=lambda other: other.estimate.peak_bytes,
    )

    def described(candidate: Candidate) -> str:
        strategy, degree, *_ = candidate.schedule
        arguments = f"strategy={strategy!r}" + (f", ulysses_degree={degree}" if strategy == "hybrid" else "")
        return f"{arguments} (about {candidate.estimate.peak_bytes / 2**20:,.1f} MiB beyond the inputs)"

    remedy = f"No other strategy would need less; {_SMALLER_CALL}"
    if smaller:
        remedy = f"These would need less, if all ranks use them: {'; '.join(map(described, smaller))}."
    return f"sp_attn ran out of memory with {described(chosen)}. {remedy}"


def sizes_of(request: Request) -> Sizes:
    form, sparse = request.form, request.form.options.sparse
    return Sizes(
        *(request.batch, form.head_dim, form.value_dim, form.dtype.itemsize, form.gradients),
        hardware=CPU if form.device.type == "cpu" else GPU,
        links=form.options.links,
        kept_share=sparse.kept_tiles / sparse.tiles if sparse else 1.0,
        gated=form.has_gate,
    )


def compare(request: Request, problem: Problem, choices: list[tuple[str, int]]) -> list[Candidate]:
    # Skip-softmax and sparse attention decide by whole query tiles, so a head's queries stay together.
    by_tiles = request.form.skipping or request.form.options.sparse is not None
    return rank_schedules(problem, sizes_of(request), choices, split_queries=not by_tiles)


def ring_refusal(request: Request, size: int) -> str | None:
    return conflict(traits(request.form, size) | {Trait.RING})


def _choices(request: Request, size: int) -> list[tuple[str, int]]:
    options = request.form.options
    if options.strategy == "auto":
        return [("ulysses", size)] if size == 1 or ring_refusal(request, size) else strategies(size)
    return [(options.strategy, options.ulysses_degree or (size if options.strategy == "ulysses" else 1))]


def problem_of(request: Request) -> Problem:
    form, queries, keys, boundaries = request.form, request.queries, request.keys, request.boundaries
    assert queries is not None and keys is not None
    Limit.TOKENS.check(max(queries.length, keys.length))
    if boundaries is not None and not boundaries[-1] == queries.length == keys.length:
        raise ValueError(
            f"cu_seqlens ends at {boundaries[-1]}, but the whole sequence has {queries.length} queries and "
            f"{keys.length} keys; pass global boundaries, the same on every rank"
        )
    if (sparse := form.options.sparse) and not sparse.tokens == queries.length == keys.length:
        raise ValueError(
            f"sparse has the grid {sparse.grid} of {sparse.tokens} tokens, but the whole sequence has {queries.length} "
            f"queries and {keys.length} keys; give the (time, height, width) of all ranks' tokens together"
        )
    mask = fitted_mask(queries.length, keys.length, form.options.band, boundaries)
    return Problem(queries, keys, mask, form.heads, form.kv_heads)
