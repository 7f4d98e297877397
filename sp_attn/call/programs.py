"""From a request to its program, through a bounded cache that all modules share."""

import logging
from functools import lru_cache, partial
from typing import NamedTuple

from sp_attn.backends.base import KernelParams
from sp_attn.call import masking
from sp_attn.call.compatibility import Trait, conflict
from sp_attn.call.request import Request, traits
from sp_attn.plan.build import build_decode_plan, build_plan
from sp_attn.plan.choose import Conditions, Strategy, choose, estimate, rank_strategies, strategies
from sp_attn.plan.cost import CPU, GPU, Machine
from sp_attn.plan.estimate import Estimate
from sp_attn.plan.geometry.band_mask import fitted_mask
from sp_attn.plan.geometry.mask import Mask
from sp_attn.plan.geometry.ranges import count, span
from sp_attn.plan.geometry.without_keys import without_freed
from sp_attn.plan.model import Details, Plan, Problem, Tactic
from sp_attn.plan.rounding import Rounding
from sp_attn.plan.schedule.passes import draft_decode, draft_passes
from sp_attn.runtime.context import Setup
from sp_attn.runtime.program import Program
from sp_attn.support.limits import Limit

MOST_PROGRAMS = 128

_LOG = logging.getLogger("sp_attn")
_CLEARLY_LESS = 0.85  # the estimates of memory are rough
_SMALLER_CALL = "use more ranks, a smaller batch or fewer tokens."
_DECODE_ADVICE = f"sp_attn ran out of memory in a call that moves no K/V. No strategy would need less; {_SMALLER_CALL}"


class Prepared(NamedTuple):
    program: Program
    plan: Plan
    tactic: Tactic


def _prepare(request: Request, rank: int) -> Prepared:
    problem, conditions = problem_of(request), conditions_of(request)
    tactic = choose(problem, conditions, _choices(request, problem.queries.size))
    plan = build_plan(problem, tactic, rank)
    passes = draft_passes(plan, conditions.details).completed()
    _LOG.debug(
        "rank %d of %d plans %d x %d tokens as %s on %s: %d wave(s) of %d stage(s), %d steps",
        *(rank, problem.queries.size, problem.queries.length, problem.keys.length),
        *(tactic, request.selection.forward.backend.name),
        *(len(plan.waves), len(plan.waves[0].stages), len(passes.steps)),
    )
    return Prepared(Program(passes, _setup(request), partial(_memory_advice, request, tactic)), plan, tactic)


prepare = lru_cache(maxsize=MOST_PROGRAMS)(_prepare)
# With a cache every step has new lengths, which a model's layers share. Those must not push out programs that last.
prepare_for_cache = lru_cache(maxsize=8)(_prepare)


@lru_cache(maxsize=8)
def prepare_decode(request: Request, rank: int) -> Program:
    passes = draft_decode(build_decode_plan(problem_of(request), rank), conditions_of(request).details)
    return Program(passes.completed(), _setup(request), lambda: _DECODE_ADVICE)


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
    band = fitted_mask(queries.length, keys.length + span(request.freed), form.options.band, boundaries)
    mask: Mask = band if request.mask is None else masking.fitted(request.mask, band, form.has_cache)
    mask = without_freed(mask, queries.length, request.freed)
    return Problem(queries, keys, mask, form.heads, form.kv_heads, _documents_with_statistics(request))


def rounding_of(request: Request) -> Rounding | None:
    """None if nothing is rounded, as with an 8-bit exchange alone on one rank."""
    assert request.queries is not None
    form, options = request.form, request.form.options
    if options.quantization is None:
        return None
    kernel, exchange = options.quantization.kernel, options.quantization.exchange
    if request.queries.size == 1 and not options.rehearses_exchange:
        exchange = None
    if kernel is None and exchange is None:
        return None
    rehearses = exchange is not None and request.queries.size == 1
    dims = form.head_dim, form.value_dim
    return Rounding(kernel, exchange, *dims, form.scales_by_head, options.softcap > 0, rehearses)


def _documents_with_statistics(request: Request) -> tuple[int, ...] | None:
    """Each has its own means and scales, so that none can spoil another's. Empty ones are left out."""
    if request.boundaries is None or rounding_of(request) is None:
        return None
    boundaries = tuple(dict.fromkeys(request.boundaries))
    Limit.ROUNDED_DOCUMENTS.check(len(boundaries) - 1)
    return boundaries if len(boundaries) > 2 else None


def conditions_of(request: Request) -> Conditions:
    form, sparse = request.form, request.form.options.sparse
    forward, backward, _, ragged, _ = request.selection
    details = Details(
        batch=request.batch,
        head_dim=form.head_dim,
        value_dim=form.value_dim,
        itemsize=form.dtype.itemsize,
        gradients=form.gradients,
        mask_heads=form.mask_heads,
        has_sinks=form.has_sinks,
        has_gate=form.has_gate,
        returns_lse=form.returns_lse,
        sparse_share=sparse.kept_tiles / sparse.tiles if sparse else None,
        has_streams=form.device.type == "cuda",
        forward_rules=forward.capabilities.rules,
        backward_rules=(backward or forward).capabilities.rules,
        has_mask=form.mask is not None,
        has_ragged_kernel=ragged is not None,
        has_pattern=form.mask is not None and form.mask.has_pattern,
        has_dropout=form.options.dropout_p > 0,
        rounding=rounding_of(request),
    )
    machine = Machine(CPU if form.device.type == "cpu" else GPU, form.options.links)
    # Skip-softmax and sparse attention decide by whole query tiles, so a head's queries stay together.
    return Conditions(details, machine, split_queries=not (form.skipping or sparse))


def ring_refusal(request: Request, size: int) -> str | None:
    return conflict(traits(request.form, size) | {Trait.RING})


def _choices(request: Request, size: int) -> list[Strategy]:
    options = request.form.options
    if options.strategy == "auto":
        return [("ulysses", size)] if size == 1 or ring_refusal(request, size) else strategies(size)
    return [(options.strategy, options.ulysses_degree or (size if options.strategy == "ulysses" else 1))]


def _setup(request: Request) -> Setup:
    assert request.keys is not None
    form, options, keys = request.form, request.form.options, request.keys.length
    factor = options.skip_softmax.factor(keys) if options.skip_softmax and form.skipping else None
    params = KernelParams(
        device=form.device,
        dtype=form.dtype,
        batch=request.batch,
        heads=form.heads,
        kv_heads=form.kv_heads,
        head_dim=form.head_dim,
        value_dim=form.value_dim,
        scale=options.softmax_scale or form.head_dim**-0.5,
        softcap=options.softcap,
        deterministic=options.deterministic,
        skip_threshold=None if factor is None else factor / max(keys, 1),
        rounding=rounding_of(request),
    )
    documents = _documents_with_statistics(request)
    return Setup(params, request.selection, options.sparse, options.links.ranks_per_node, options.dropout_p, documents)


def _memory_advice(request: Request, tactic: Tactic) -> str:
    problem, conditions = problem_of(request), conditions_of(request)
    size, failed = problem.queries.size, estimate(problem, conditions, tactic)
    others = [] if size == 1 or ring_refusal(request, size) else rank_strategies(problem, conditions, strategies(size))
    smaller = [other.estimate for other in others if other.estimate.peak_bytes < _CLEARLY_LESS * failed.peak_bytes]
    smaller.sort(key=lambda other: other.peak_bytes)
    remedy = f"No other strategy would need less; {_SMALLER_CALL}"
    if smaller:
        remedy = f"These would need less, if all ranks use them: {'; '.join(map(_described, smaller))}."
    return f"sp_attn ran out of memory with {_described(failed)}. {remedy}"


def _described(option: Estimate) -> str:
    strategy, degree = option.tactic.strategy, option.tactic.degree
    arguments = f"strategy={strategy!r}" + (f", ulysses_degree={degree}" if strategy == "hybrid" else "")
    return f"{arguments} (about {option.peak_bytes / 2**20:,.1f} MiB beyond the inputs)"
