"""The planner against a simulated clock: models whose costs and hit rates are known."""

import numpy as np
import pytest

from scripted import Loop, ScriptedModel, random_logits
from specdec.speculation.acceptance_stats import AcceptanceStats
from specdec.speculation.costs import TargetCost
from specdec.speculation.drafters.skimming import OPENING
from specdec.speculation.planner import Planner, Question
from specdec.speculation.proposal import SKIMMED
from specdec.speculation.proposer import PlannedProposer

VOCAB, TOKENS = 64, 600
TEXT = np.random.default_rng(0).integers(0, VOCAB, 4096)
LUCK = np.random.default_rng(1).random(4096)

CURVES = {
    "cpu int8": lambda width, _: 1 + 0.17 * (width - 1),
    "cpu fp32": lambda width, _: 1 + 0.07 * (width - 1),
    "gpu": lambda width, _: 1 + 0.1 * max(0, width - 16),
    "gpu int8": lambda width, _: 1 + 0.01 * width + 2.5 * (width > 5),
}


def knowing(rate):
    """Right with probability `rate(position)`, and just as confident when wrong."""

    def logits(history):
        position = len(history)
        return 5.0 * (np.arange(VOCAB) == (TEXT[position] + (LUCK[position] > rate(position))) % VOCAB)

    return logits


def simulate(curve, rate, step=0.1, noise=0.0, **limits):
    jitter = np.random.default_rng(2)
    target = ScriptedModel(
        knowing(lambda _: 1), VOCAB, top=2, cost=lambda *a: curve(*a) * jitter.lognormal(0, noise), **limits
    )
    drafting = knowing(rate if callable(rate) else lambda _: rate)
    return Loop(
        target, ScriptedModel(drafting, VOCAB, top=2, cost=lambda n, _: step * (1 + 0.1 * (n - 1)), **limits)
    )


def stats_of(loop, tokens=TOKENS, **options):
    return loop.generate(TEXT[:8].tolist(), max_tokens=tokens, **{"speculate": "draft"} | options).stats


def usual_length(stats):
    return stats.drafted / stats.rounds


def best_fixed_speed(curve, rate, step):
    return max((1 - rate ** (k + 1)) / (1 - rate) / (curve(k + 1, 0) + k * step) for k in range(20))


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("rate", [0.5, 0.85])
def test_it_comes_near_the_best_fixed_length_on_a_noisy_machine(curve, rate):
    stats = stats_of(simulate(CURVES[curve], rate, noise=0.05), tokens=1000)
    assert stats.tokens_per_second > 0.9 * best_fixed_speed(CURVES[curve], rate, 0.1)


def test_on_a_flat_curve_it_drafts_long_but_not_past_the_flat():
    stats = stats_of(simulate(CURVES["gpu"], 0.93, step=0.02), tokens=2000)
    assert 10 < usual_length(stats) < 18


def test_it_stays_below_a_cliff():
    stats = stats_of(simulate(CURVES["gpu int8"], 0.8, step=0.03), tokens=1500)
    assert stats.draft_lengths[4] > 0.8 * stats.rounds


@pytest.mark.parametrize(
    ("rate", "step"), [(0.0, 0.1), (0.9, 2.5)], ids=["useless", "slower than the target"]
)
def test_a_draft_that_cannot_pay_goes_dormant_and_is_still_tried(rate, step):
    loop = simulate(CURVES["cpu int8"], rate, step)
    speeds = [stats_of(loop, tokens=100, speculate="auto").tokens_per_second for _ in range(12)]
    assert len(speeds) / sum(1 / speed for speed in speeds) > 0.97
    loop.draft.passes.clear()
    for _ in range(8):
        stats_of(loop, tokens=100)
    assert 0 < len(loop.draft.passes) < 100


def test_a_dormant_draft_wakes_when_it_becomes_good():
    loop = simulate(CURVES["cpu int8"], lambda position: 0.9 * (position > 200))
    request = loop.submit(TEXT[:8].tolist(), max_tokens=900, speculate="draft")
    loop.drain()
    assert np.mean([len(chunk.token_ids) for chunk in request.chunks[-50:]]) > 2.5


def reading(per_token):
    """A draft that goes by the last two tokens, and so is as good after skimming."""
    logits = random_logits(VOCAB, 3, scale=3, memory=2)
    draft = ScriptedModel(logits, VOCAB, cost=lambda n, _: 0.1 + per_token * (n - 1))
    return Loop(ScriptedModel(logits, VOCAB, cost=CURVES["cpu int8"]), draft)


@pytest.mark.parametrize(
    ("per_token", "max_tokens", "read"),
    [(0.02, 4, 0), (0.02, 96, SKIMMED - 1), (0.001, 96, 1000)],
    ids=["nothing", "skims", "all"],
)
def test_how_much_of_a_long_prompt_the_draft_reads(per_token, max_tokens, read):
    loop, prompt = reading(per_token), TEXT[:1000].tolist()
    result = loop.generate(prompt, max_tokens=max_tokens, speculate="draft")
    assert result.token_ids == reading(0).generate(prompt, max_tokens=max_tokens, speculate="off").token_ids
    assert result.stats.accepted == result.stats.drafted and bool(result.stats.drafted) == bool(read)
    seen = prompt[:OPENING] + prompt[1000 - read + OPENING :] + result.token_ids[:80] if read else []
    assert loop.draft.texts[0][: len(seen)] == seen


def test_a_draft_that_skimmed_reads_it_all_once_the_answer_turns_out_long():
    loop, prompt = reading(0.007), TEXT[:1000].tolist()
    loop.generate([1], max_tokens=200, speculate="draft")  # it learns what a second is worth
    loop.draft.passes.clear()
    result = loop.generate(prompt, max_tokens=2400, speculate="draft")
    (first,) = loop.draft.passes[0]
    assert first.tokens[OPENING:] != prompt[OPENING:SKIMMED]
    assert loop.draft.texts[first.slot][:3300] == (prompt + result.token_ids)[:3300]


@pytest.mark.parametrize("prompt", [500, 1000, 2000, 3000, 3900])
def test_a_long_prompt_costs_little_even_if_skimming_ruins_the_draft(prompt):
    loop = simulate(CURVES["cpu int8"], 0.7)
    loop.draft.cost = lambda n, context: 0.1 + 0.012 * (n - 1) * (1 + context / 3000)
    stats_of(loop, tokens=200)
    stats = loop.generate(TEXT[1 : prompt + 1].tolist(), max_tokens=96, speculate="draft").stats
    assert stats.tokens_per_second > 0.94


def test_it_backs_off_as_the_batch_fills():
    lengths = []
    for clients in (1, 16):
        loop = simulate(CURVES["cpu int8"], 0.7, slots=16)
        requests = [
            loop.submit(TEXT[: 8 + n].tolist(), max_tokens=120, speculate="draft") for n in range(clients)
        ]
        loop.drain()
        lengths.append(np.mean([usual_length(request.outcome.stats) for request in requests]))
    assert lengths[0] > 1.5 and lengths[1] < 0.6


def slow_planting(monkeypatch, loop, seconds):
    """Each tree takes the host so long."""
    plant = PlannedProposer._plant

    def slowly(*arguments):
        loop.clock.now += seconds
        return plant(*arguments)

    monkeypatch.setattr(PlannedProposer, "_plant", slowly)


def test_where_no_row_pays_a_large_batch_stops_paying_for_trees(monkeypatch):
    def seconds(speculate):
        loop = simulate(lambda width, _: 1 + 0.5 * max(0, width - 16), 0.7, slots=16)
        with monkeypatch.context() as patch:
            slow_planting(patch, loop, 0.015)  # a quarter of a pass in all
            start = loop.clock()
            for n in range(16):
                loop.submit(TEXT[: 8 + n].tolist(), max_tokens=300, speculate=speculate)
            loop.drain()
        return loop.clock() - start

    assert seconds("auto") < 1.04 * seconds("off")


def test_speculation_returns_as_soon_as_that_batch_has_shrunk(monkeypatch):
    loop = simulate(lambda width, _: 1 + 0.5 * max(0, width - 16), 0.9, slots=16)
    slow_planting(monkeypatch, loop, 0.015)
    last, *_ = (loop.submit(TEXT[: 8 + n].tolist(), max_tokens=150 if n else 250) for n in range(16))
    loop.drain()
    assert np.mean([len(chunk.token_ids) for chunk in last.chunks[-10:]]) > 3


def test_the_first_prefill_shows_what_a_wide_pass_costs():
    def cost(width, _):
        return 0.004 + 5e-5 * max(0, width - 16)

    loop = simulate(cost, 0.7)
    loop.generate(TEXT[:100].tolist(), max_tokens=1)
    curve = loop.planner.target_cost.curve(1, 0, 64)
    assert curve[64] - curve[32] == pytest.approx(cost(64, 0) - cost(32, 0), rel=0.25)


def planner_on_a_gpu(num_sequences, jump=0.0):
    """At the start of a round. A pass takes 7 ms, and `jump` more if it has any draft token."""
    planner = Planner(lambda num_tokens: num_tokens, 256)
    curve = [0.007 + jump * (size > num_sequences) for size in range(129)]
    planner.target_cost.curve = lambda *_: curve
    planner.draft_cost.observe(1, 0.0004)
    all_stats = [AcceptanceStats("greedy") for _ in range(num_sequences)]
    planner.begin(all_stats, 0, 0, room=128, max_branch_tokens=128)
    return planner, all_stats


def test_a_batch_shares_a_jump_in_cost_that_no_request_would_pay_alone():
    planner, all_stats = planner_on_a_gpu(32, jump=0.001)
    assert all(planner.worth_asking([Question(stats, 1.0, 0.0, 0, range(1), 96) for stats in all_stats]))
    assert planner.give_rows([(0.7, all_stats[0])]) == []
    assert planner.reserve_if_it_pays(all_stats[0], 1, 0.7) and planner.reserve(all_stats[0], -1)
    assert planner.give_rows([(0.7, stats) for stats in all_stats]) == list(range(32))


def test_an_unlikely_draft_token_is_left_out_even_where_the_pass_has_room_for_free():
    planner, (stats,) = planner_on_a_gpu(1)
    assert planner.give_rows([(0.2, stats), (0.002, stats)]) == [0]


def test_a_row_that_padding_pays_for_anyway_is_always_filled():
    stats = stats_of(simulate(lambda width, _: width, 0.3, step=0.05, least=2))
    assert stats.draft_lengths[1] > 0.9 * stats.rounds


def test_it_is_deterministic():
    first, second = (stats_of(simulate(CURVES["cpu fp32"], 0.7, noise=0.1), tokens=200) for _ in range(2))
    assert first == second


def test_the_cost_curve_follows_load_and_context_and_shrugs_off_a_hiccup():
    cost, random = TargetCost(), np.random.default_rng(0)

    def true(width, context, load):
        return load * (0.04 + 0.003 * width + 1e-5 * context)

    for load in (1, 2):
        for _ in range(300):
            width, context = random.integers(1, 9), random.integers(0, 2000)
            cost.observe(width, 1, context, true(width, context, load) * random.lognormal(0, 0.02))
        cost.observe(4, 1, 1500, 5.0)
        expected = [true(width, 1500, load) for width in range(1, 9)]
        assert cost.curve(1, 1500, 8)[1:] == pytest.approx(expected, rel=0.12)


@pytest.mark.parametrize(("slowdown", "used"), [(1.0, True), (1.5, False)])
def test_overlap_stays_on_only_where_it_gains(slowdown, used):
    planner = Planner(lambda num_tokens: num_tokens, 64)
    stats = AcceptanceStats("greedy", num_tokens=4)
    overlapped = 0
    planner.target_cost.observe(4, 1, 0, 1.0)
    planner.draft_cost.observe(1, 0.1)
    for _ in range(200):
        planner.begin([stats], 0, 0, room=0, max_branch_tokens=0)
        if planner.overlap_steps(4):
            overlapped += 1
            planner.observe_overlap(slowdown, steps_saved=1)
    assert overlapped > 170 if used else 0 < overlapped < 30
