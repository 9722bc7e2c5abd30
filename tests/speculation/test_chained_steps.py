"""On a GPU, a greedy round's draft steps are bought at once, and the host waits only after the last."""

import pytest

from scripted import Loop, ScriptedHead, ScriptedModel, near, random_logits

LOGITS = random_logits(6, 1, scale=3, memory=2)


def pair(kind, chained, noise=0.7, step=0.0003):
    draft = kind(near(LOGITS, 6, 2, noise), 6, cost=lambda *_: step, max_chained_passes=chained)
    return Loop(ScriptedModel(LOGITS, 6, max_branch_tokens=0), draft)


def run(loop, count=1, **options):
    name = "head" if isinstance(loop.draft, ScriptedHead) else "draft"
    loop.draft.waits = 0
    requests = [loop.submit([n, 1], max_tokens=80, speculate=name, **options) for n in range(count)]
    loop.drain()
    assert not loop.draft.faults
    return [request.outcome for request in requests]


@pytest.mark.parametrize("kind", [ScriptedModel, ScriptedHead])
@pytest.mark.parametrize("count", [1, 3])
def test_chained_steps_draft_the_same_tokens_with_one_wait_a_round(kind, count):
    chained = pair(kind, 16)
    results, stepwise = run(chained, count, draft_tokens=5), run(pair(kind, 1), count, draft_tokens=5)
    assert [(r.token_ids, r.stats.accepted, r.stats.drafted) for r in results] == [
        (r.token_ids, r.stats.accepted, r.stats.drafted) for r in stepwise
    ]
    assert chained.draft.waits <= len(chained.target.passes) < len(chained.draft.passes) / 3


@pytest.mark.parametrize("options", [{"temperature": 1.0}, {"repetition_penalty": 1.3}])
def test_a_request_whose_token_is_not_the_top_candidate_waits_for_each_step(options):
    loop = pair(ScriptedModel, 16)
    run(loop, draft_tokens=5, **options)
    assert loop.draft.waits == len(loop.draft.passes)


def test_the_planner_buys_more_steps_of_a_better_draft_and_learns_what_one_costs():
    def steps_for_a_wait(noise):
        loop = pair(ScriptedModel, 16, noise)
        for _ in range(3):
            loop.draft.passes.clear()
            run(loop)
        assert loop.planner.draft_cost.step == pytest.approx(0.0003, rel=0.3)
        return len(loop.draft.passes) / loop.draft.waits

    assert steps_for_a_wait(0.1) > 1.5 * steps_for_a_wait(5) > 1.5


def test_steps_end_with_the_drafts_context():
    loop = pair(ScriptedModel, 16)
    loop.draft.context_length = 20
    assert len(run(loop, draft_tokens=8)[0].token_ids) == 80
