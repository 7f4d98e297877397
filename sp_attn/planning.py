"""From a request to a program, through a bounded cache that all modules share."""

from functools import lru_cache
from typing import NamedTuple

from sp_attn import capture
from sp_attn.backends.base import KernelParams
from sp_attn.compatibility import Trait, conflict
from sp_attn.mask import fitted_mask
from sp_attn.plan.build import build_plan
from sp_attn.plan.choose import Candidate, rank_schedules, strategies
from sp_attn.plan.cost import CPU, GPU, Sizes
from sp_attn.plan.model import Problem
from sp_attn.request import Request, traits
from sp_attn.runners.program import Program


class Prepared(NamedTuple):
    program: Program
    problem: Problem
    chosen: Candidate


@lru_cache(maxsize=128)
def prepare(request: Request, rank: int) -> Prepared:
    form, options = request.form, request.form.options
    capture.refuse_new_program(form.device)
    problem = _problem(request)
    size = problem.queries.size
    chosen = compare(request, problem, _choices(request, size))[0]
    factor = options.skip_softmax.factor(problem.keys.length) if options.skip_softmax and form.skipping else None
    params = KernelParams(
        *(form.device, form.dtype, request.batch, form.heads, form.kv_heads, form.head_dim, form.value_dim),
        scale=options.softmax_scale or form.head_dim**-0.5,
        softcap=options.softcap,
        deterministic=options.deterministic,
        skip_threshold=None if factor is None else factor / max(problem.keys.length, 1),
    )
    plan = build_plan(problem, chosen.schedule, rank)
    return Prepared(Program(plan, request.selection, params, size), problem, chosen)


def compare(request: Request, problem: Problem, choices: list[tuple[str, int]]) -> list[Candidate]:
    form = request.form
    hardware = CPU if form.device.type == "cpu" else GPU
    sizes = Sizes(
        request.batch,
        form.head_dim,
        form.value_dim,
        form.dtype.itemsize,
        form.gradients,
        hardware,
        form.options.links,
    )
    # Skip-softmax decides by whole query tiles, so a head's queries stay together.
    return rank_schedules(problem, sizes, choices, split_queries=not form.skipping)


def ring_refusal(request: Request, size: int) -> str | None:
    return conflict(traits(request.form, size) | {Trait.RING})


def _choices(request: Request, size: int) -> list[tuple[str, int]]:
    options = request.form.options
    if options.strategy == "auto":
        return [("ulysses", size)] if size == 1 or ring_refusal(request, size) else strategies(size)
    return [(options.strategy, options.ulysses_degree or (size if options.strategy == "ulysses" else 1))]


def _problem(request: Request) -> Problem:
    form, queries, keys, boundaries = request.form, request.queries, request.keys, request.boundaries
    assert queries is not None and keys is not None
    if boundaries is not None and not boundaries[-1] == queries.length == keys.length:
        raise ValueError(
            f"cu_seqlens ends at {boundaries[-1]}, but the whole sequence has {queries.length} queries and "
            f"{keys.length} keys; pass global boundaries, the same on every rank"
        )
    mask = fitted_mask(queries.length, keys.length, form.options.band, boundaries)
    return Problem(queries, keys, mask, form.heads, form.kv_heads)
