"""Properties of schedules, checked with no process and no tensor."""

import random
from dataclasses import replace
from itertools import accumulate

import pytest

from sp_attn import Link, Links
from sp_attn.plan.build import build_decode_plan, build_plan
from sp_attn.plan.choose import Conditions, choose, estimate, rank_strategies, strategies
from sp_attn.plan.cost import GPU, Machine, Pricer
from sp_attn.plan.geometry import placement
from sp_attn.plan.geometry.band_mask import fitted_mask
from sp_attn.plan.model import Details, Problem, Tactic
from sp_attn.plan.rounding import Rounding
from sp_attn.plan.schedule import dense
from sp_attn.plan.schedule.lifetimes import peak_bytes
from sp_attn.plan.schedule.passes import draft_decode, draft_passes
from sp_attn.plan.schedule.rounding_steps import AttendRounded, PackRounded, RestoreOutput
from sp_attn.plan.schedule.steps import MAIN, SIDE, Await, Free, HandOver, Send, Signal, Wait
from tests.plan.test_plan import RULES, random_problem, random_tactic

LINK = 2  # a transfer runs here, between its Send and its Wait


class Replay:
    """Follows a schedule as the host issues it. Each stream has the set of accesses that it is known to come after."""

    def __init__(self, schedule, is_backward):
        self.live = {*schedule.inputs.values(), *(schedule.kept if is_backward else ())}
        self.given = {x.memory for x in self.live}
        self.owner, self.accesses, self.events, self.in_flight = {}, {}, {}, {}
        self.after = [{"start"}, set()]
        self.handed_over = set()
        for index, step in enumerate(schedule.steps):
            self.step(index, step)

        assert not self.in_flight, "a transfer is never waited for"
        results = {*schedule.outputs.values(), *(() if is_backward else schedule.kept)}
        assert results <= self.live, "a result is freed"
        assert {x.memory for x in self.live} <= self.given | {x.memory for x in results}, "a buffer is never freed"
        every_access = {name for accesses in self.accesses.values() for name, _ in accesses}
        assert every_access <= self.after[MAIN], "the call returns before all its work is ordered"
        assert {x.memory for x in results if self.owner.get(x.memory) == SIDE} <= self.handed_over

    def step(self, index, step):
        after = self.after[step.stream]
        if isinstance(step, Signal):
            self.events[step.event] = set(after)
        elif isinstance(step, Await):
            after |= self.events[step.event]
        elif isinstance(step, Free):
            self.free(step)
        else:
            assert "start" in after, "the side stream starts before the caller's has made the inputs"
            assert {*step.reads(), *step.updates()} <= self.live, f"{step} uses a buffer that does not exist"
            self.work(index, step, after)

    def work(self, index, step, after):
        if isinstance(step, Wait):
            after |= self.in_flight.pop(step.received)
        if isinstance(step, HandOver):
            self.handed_over |= {x.memory for x in step.buffers}
        made = [x for x in step.makes() if x.base is None]
        self.live.update(step.makes())
        self.owner.update(dict.fromkeys(made, step.stream))
        name = (LINK, index) if isinstance(step, Send) else index
        written = {x.memory for x in (*step.updates(), *made)}
        assert not written & self.given, f"{step} writes to an input"
        for memory in written | {x.memory for x in step.reads()}:
            earlier = self.accesses.setdefault(memory, [])
            conflicts = {other for other, wrote in earlier if wrote or memory in written}
            assert conflicts <= after, f"{step} races for {memory.name}"
            earlier.append((name, memory in written))
        if isinstance(step, Send):
            self.in_flight[step.received] = after | {name}
        else:
            after.add(name)

    def free(self, step):
        """The allocator hands the memory to the next step of the stream that allocated it."""
        assert set(step.buffers) <= self.live, "a buffer is freed twice"
        self.live -= set(step.buffers)
        for memory in {x.memory for x in step.buffers}:
            assert not any(x.memory is memory for x in self.live), f"a view outlives {memory.name}"
            uses = {name for name, _ in self.accesses[memory]}
            assert uses <= self.after[self.owner[memory]], f"{memory.name} is freed early"


def check(passes):
    Replay(passes.forward, is_backward=False)
    if passes.backward:
        Replay(passes.backward, is_backward=True)


def check_pairing(passes_by_rank):
    """All ranks start the same transfers in the same order, and each part has the size that its receiver expects."""
    sends_by_rank = [[step for step in passes.steps if isinstance(step, Send)] for passes in passes_by_rank]
    for sends in zip(*sends_by_rank, strict=True):
        assert len({(send.reach, send.message.itemsize) for send in sends}) == 1
        sent = {(rank, peer): size for rank, send in enumerate(sends) for peer, size in send.to_peers}
        received = {(peer, rank): size for rank, send in enumerate(sends) for peer, size in send.from_peers}
        assert sent == received


def random_details(rng, problem):
    return Details(
        *(rng.choice([1, 1, 2]), 16, rng.choice([16, 8]), rng.choice([2, 4])),
        gradients=rng.random() < 0.6,
        mask_heads=rng.choice([None, None, 1, problem.heads]),
        has_sinks=rng.random() < 0.3,
        returns_lse=rng.random() < 0.3,
        has_streams=rng.random() < 0.8,
        forward_rules=rng.choice(RULES),
        backward_rules=rng.choice(RULES),
    )


@pytest.fixture(autouse=True)
def small_rings_take_two_streams(monkeypatch):
    monkeypatch.setattr(dense, "TWO_STREAM_WORK", 0)


@pytest.mark.parametrize("seed", range(300))
def test_no_buffer_is_read_early_or_freed_early_on_any_stream(seed):
    rng = random.Random(seed)
    size = rng.choice([1, 2, 3, 4, 6, 8])
    problem, _ = random_problem(rng, size)
    details = random_details(rng, problem)
    tactic = random_tactic(rng, problem)
    if tactic.strategy == "ulysses" and problem.queries == problem.keys and rng.random() < 0.3:
        tactic = tactic._replace(split_queries=False)
        details = details._replace(sparse_share=0.5, has_gate=rng.random() < 0.5, mask_heads=None, has_sinks=False)
    all_passes = [draft_passes(build_plan(problem, tactic, rank), details).completed() for rank in range(size)]
    for passes in all_passes:
        check(passes)
    check_pairing(all_passes)
    assert len({tuple(passes.backward.inputs) for passes in all_passes if passes.backward}) <= 1


@pytest.mark.parametrize("seed", range(100))
def test_in_8_bits_too(seed):
    rng = random.Random(seed)
    size = rng.choice([2, 3, 4, 6, 8])
    problem, _ = random_problem(rng, size)
    details = random_details(rng, problem)
    kernel, exchange = rng.choice([(None, "int8"), ("int8", None), ("fp8", "int8"), ("int8", "fp8")])
    rounding = Rounding(kernel, exchange, 16, details.value_dim, kernel == "fp8", has_softcap=seed % 5 == 0)
    details, tactic = details._replace(gradients=False, rounding=rounding), random_tactic(rng, problem)
    all_passes = [draft_passes(build_plan(problem, tactic, rank), details).completed() for rank in range(size)]
    check_pairing(all_passes)
    for passes in all_passes:
        check(passes)
        sends = [step for step in passes.steps if isinstance(step, Send) and step.operands[0] not in ("moments", "lse")]
        assert all(step.message.is_rounded == bool(exchange) for step in sends)
        rounded = [x for step in passes.steps if isinstance(step, PackRounded) for x in step.sources.values()]
        assert not any(x.is_rounded for x in rounded), "a tensor is rounded twice"


@pytest.mark.parametrize("seed", range(40))
def test_decoding_too(seed):
    rng = random.Random(seed)
    size = rng.choice([2, 3, 8])
    problem, _ = random_problem(rng, size)
    problem = problem._replace(keys=placement.zigzag(problem.keys.length, size))
    details = random_details(rng, problem)._replace(gradients=False)
    all_passes = [draft_decode(build_decode_plan(problem, rank), details).completed() for rank in range(size)]
    for passes in all_passes:
        check(passes)
    check_pairing(all_passes)


def llama(ranks, tokens, causal=False, place=placement.contiguous):
    placed = place(tokens, ranks)
    return Problem(placed, placed, fitted_mask(tokens, tokens, (-1, 0 if causal else -1), None), 32, 8)


LLAMA = Details(1, 128, 128, 2, has_streams=True)
TWO_STREAMS = [Tactic("ulysses", 8, 1), Tactic("ring", 1, 32), Tactic("hybrid", 2, 8)]


@pytest.mark.parametrize("tactic", TWO_STREAMS, ids=lambda tactic: tactic.strategy)
def test_the_check_notices_a_missing_wait_and_an_early_free(tactic):
    schedule = draft_passes(build_plan(llama(8, 4096), tactic, 3), LLAMA).completed().forward
    steps = schedule.steps
    assert any(step.stream == SIDE for step in steps)

    def fails(changed):
        try:
            Replay(schedule._replace(steps=changed), is_backward=False)
        except AssertionError:
            return True
        return False

    def without(index):
        return steps[:index] + steps[index + 1 :]

    assert not fails(steps)
    assert all(fails(without(index)) for index, step in enumerate(steps) if isinstance(step, Wait))
    assert fails([step for step in steps if not isinstance(step, Await) or step.event == 0])
    for index, step in enumerate(steps):
        if isinstance(step, Free):
            assert fails([*steps[: index - 1], step, steps[index - 1], *steps[index + 1 :]])
    assert fails([replace(step, stream=MAIN) if isinstance(step, Signal) else step for step in steps])


def test_a_rings_schedule_is_linear_in_the_ranks():
    def size(ranks):
        plan = build_plan(llama(ranks, 64 * ranks, True, placement.zigzag), Tactic("ring", 1, 32), ranks // 2)
        steps = draft_passes(plan, LLAMA._replace(gradients=True)).completed().steps
        return len(steps) + sum(len(step.to_peers) + len(step.from_peers) for step in steps if isinstance(step, Send))

    assert size(2048) < 8.2 * size(256)


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("ranks", [8, 32])
def test_an_outline_is_priced_as_the_real_schedule_is(ranks, causal, gradients):
    problem = llama(ranks, 4096 * ranks, causal, placement.zigzag if causal else placement.contiguous)
    conditions = Conditions(LLAMA._replace(gradients=gradients), Machine(GPU, Links(ranks_per_node=ranks)))
    for candidate in rank_strategies(problem, conditions, strategies(ranks)):
        seconds, peaks = [], []
        for rank in (0, ranks // 2, ranks - 1):
            passes = draft_passes(build_plan(problem, candidate.tactic, rank), conditions.details)
            seconds.append(Pricer(conditions.machine, conditions.details, rank).price(passes).seconds)
            peaks.append(peak_bytes(passes.completed().steps))
        assert candidate.estimate.seconds == pytest.approx(max(seconds), rel=0.2), candidate.tactic
        assert candidate.estimate.peak_bytes == pytest.approx(max(peaks), rel=0.25), candidate.tactic


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("gradients", [False, True])
def test_a_rings_memory_does_not_grow_with_the_ranks(causal, gradients):
    def peak(ranks):
        plan = build_plan(llama(ranks, 4096 * ranks, causal, placement.zigzag), Tactic("ring", 1, 32), 0)
        return peak_bytes(draft_passes(plan, LLAMA._replace(gradients=gradients)).completed().steps)

    assert peak(64) == peak(8)


@pytest.mark.parametrize("tokens", [1024, 8192, 32768, 2**18])
@pytest.mark.parametrize("ranks", [4, 16])
def test_the_search_passes_over_no_faster_strategy(ranks, tokens):
    problem, conditions = llama(ranks, tokens, True, placement.zigzag), Conditions(LLAMA, Machine(GPU, Links()))
    alone = [
        estimate(problem, conditions, choose(problem, conditions, [choice])).seconds for choice in strategies(ranks)
    ]
    assert estimate(problem, conditions, choose(problem, conditions, strategies(ranks))).seconds == min(alone)


def test_8_bits_are_priced():
    problem, slow = llama(8, 2**17), Link(25e-6, 1e9)

    def seconds(links, *formats):
        details = LLAMA._replace(rounding=Rounding(*formats, 128, 128, formats[0] == "fp8") if formats else None)
        return estimate(problem, Conditions(details, Machine(GPU, links)), Tactic("ulysses", 8, 1)).seconds

    assert 0.5 < seconds(Links(slow, slow), None, "int8") / seconds(Links(slow, slow)) < 0.6  # bound by the bytes
    assert 0.7 < seconds(Links(), "fp8", None) / seconds(Links()) < 0.85  # by the kernel


FP8_AND_INT8 = Rounding("fp8", "int8", 128, 128, scales_by_head=True)


@pytest.mark.parametrize("exchange", [None, "int8"])
def test_an_output_that_travels_rounded_is_restored_by_its_pack(exchange):
    details = LLAMA._replace(rounding=FP8_AND_INT8._replace(exchange=exchange))
    steps = draft_passes(build_plan(llama(8, 4096), Tactic("ulysses", 8, 1), 3), details).steps
    lses = [step.lse for step in steps if isinstance(step, AttendRounded)]
    by_packs = [step.lse for step in steps if isinstance(step, PackRounded) and step.lse]
    apart = [step.lse for step in steps if isinstance(step, RestoreOutput)]
    assert len(lses) == 4 and (by_packs, apart) == ((lses, []) if exchange else ([], lses))


def test_a_rank_sends_one_record_of_moments_for_each_kv_head():
    plan = build_plan(llama(8, 2**17), Tactic("ulysses", 8, 1), 3)
    first = next(
        step for step in draft_passes(plan, LLAMA._replace(rounding=FP8_AND_INT8)).steps if isinstance(step, Send)
    )
    assert first.to_peers == tuple((peer, 8 * (2 * (2 * 128 + 2) + 4)) for peer in range(8))


@pytest.mark.parametrize(("tokens", "link"), [(2**15, Link(15e-6, 300e9)), (2**17, Link(25e-6, 45e9))])
def test_8_bit_kernels_are_not_cut_into_many_calls_on_one_stream(tokens, link):
    """In replay on an H100, gather was slower than Ulysses on the first, and hybrid no faster on the second."""
    conditions = Conditions(LLAMA._replace(rounding=FP8_AND_INT8), Machine(GPU, Links(link, link)))
    assert choose(llama(8, tokens, True, placement.zigzag), conditions, strategies(8)).strategy == "ulysses"


def test_the_slowest_legal_links_are_priced():
    crawl = Link(0, 1e-30)
    problem, conditions = llama(8, 32768), Conditions(LLAMA, Machine(GPU, Links(crawl, crawl)))
    assert 1e30 < estimate(problem, conditions, choose(problem, conditions, strategies(8))).seconds < float("inf")


def test_documents_on_slow_links_get_the_whole_search():
    """In this layout gather is uneven, and Ulysses sends too much."""
    lengths = [32768, *[4096] * 24]
    problem = llama(8, sum(lengths))
    problem = problem._replace(mask=fitted_mask(sum(lengths), sum(lengths), (-1, 0), (0, *accumulate(lengths))))
    slow = Link(25e-6, 20e9)
    conditions = Conditions(LLAMA, Machine(GPU, Links(slow, slow)))
    seconds = [other.estimate.seconds for other in rank_strategies(problem, conditions, strategies(8))]
    assert seconds[0] < 1.05 * min(seconds)
