"""Requests, cancellations, preemptions and prefix reuse in any order change no request's text."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from scripted import Loop, NoRepeats, ScriptedModel, StatefulModel, near, random_logits

VOCAB, CONTEXT = 6, 96
LOGITS = random_logits(VOCAB, 1, scale=3)
OPTIONS = st.fixed_dictionaries(
    {
        "max_tokens": st.sampled_from([1, 5, 30, None]),
        "temperature": st.sampled_from([0, 1.0]),
        "seed": st.just(1),
        "frequency_penalty": st.sampled_from([0, 0.3]),
        "draft_tokens": st.sampled_from([None, 0, 3]),
        "cache_key": st.sampled_from([None, None, "other"]),
        "group": st.sampled_from([None, "a", "a", "b"]),
    }
)


class Traffic(RuleBasedStateMachine):
    model = ScriptedModel
    preemptions = reused = 0

    @initialize(
        budget=st.sampled_from([96, 128, 999]),
        max_rows=st.sampled_from([1, 3]),
        width=st.sampled_from([4, 64]),
    )
    def start(self, budget, max_rows, width):
        limits = {
            "slots": 3,
            "max_rows": max_rows,
            "max_width": width,
            "max_logits": width,
            "context_length": CONTEXT,
        }
        draft = self.model(near(LOGITS, VOCAB, 2), VOCAB, cost=lambda *_: 0.0005, **limits)
        self.loop = Loop(self.model(LOGITS, VOCAB, **limits), draft, budget=budget)
        self.budget, self.requests, self.texts = budget, [], [[1, 2, 3] * 7]

    @rule(data=st.data(), options=OPTIONS, grammar=st.booleans(), copies=st.integers(1, 3))
    def submit(self, data, options, grammar, copies):
        """The prompt goes on from some of an earlier text."""
        earlier = data.draw(st.sampled_from(self.texts))[: data.draw(st.sampled_from([0, 20, 50]))]
        for last in range(copies):
            prompt = [*earlier, last]
            request = self.loop.submit(prompt, rule=NoRepeats(VOCAB) if grammar else None, **options)
            self.requests.append((request, prompt, options, grammar))
            self.texts.append(request.sequence.tokens)

    @precondition(lambda self: self.requests)
    @rule(data=st.data())
    def cancel(self, data):
        data.draw(st.sampled_from(self.requests))[0].sequence.cancelled = True

    @rule(rounds=st.sampled_from([1, 4, 15]))
    def run(self, rounds):
        for _ in range(rounds):
            self.loop.step()
            self.the_caches_are_within_the_budget_and_right()

    @invariant()
    def the_caches_are_within_the_budget_and_right(self):
        loop = self.loop
        for model in (loop.target, loop.draft):
            assert sum(map(len, model.cache)) <= self.budget
            assert not getattr(model, "faults", None)
        for sequence in loop.scheduler.running:
            held, count = loop.target.cache[loop.cache.slot(sequence)], sequence.num_computed_tokens
            assert held[:count] == sequence.tokens[:count]

    def teardown(self):
        if not hasattr(self, "loop"):
            return
        self.loop.drain()
        self.the_caches_are_within_the_budget_and_right()
        assert self.loop.cache.available_blocks == self.loop.cache.num_blocks
        for request, prompt, options, grammar in self.requests:
            alone = Loop(ScriptedModel(LOGITS, VOCAB, context_length=CONTEXT), warm=False).generate(
                prompt, rule=NoRepeats(VOCAB) if grammar else None, **options | {"draft_tokens": 0}
            )
            result = request.outcome
            whole = result.finish_reason == "length"
            assert whole or request.sequence.cancelled
            assert result.token_ids == alone.token_ids[: None if whole else len(result.token_ids)]
            assert [token for chunk in request.chunks for token in chunk.token_ids] == result.token_ids
            Traffic.preemptions += result.stats.preemptions
            Traffic.reused += result.stats.cached_tokens


@pytest.mark.parametrize(("model", "examples"), [(ScriptedModel, 100), (StatefulModel, 60)])
def test_any_traffic_gives_each_request_its_own_text(model, examples):
    Traffic.model, Traffic.preemptions, Traffic.reused = model, 0, 0
    chosen = settings(max_examples=examples, stateful_step_count=12, derandomize=True, deadline=None)
    run_state_machine_as_test(Traffic, settings=chosen)
    assert Traffic.preemptions > 10 and Traffic.reused > 100
