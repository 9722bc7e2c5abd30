"""Requests, cancellations, preemptions, pins, restarts and damaged files in any order change no text.

The scripted models read their history through the block tables, and check what each block was computed
after. So a text is the same whether its prefix came from memory, from disk or from a prefill.
"""

import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from scripted import Loop, NoRepeats, ScriptedHead, ScriptedModel, StatefulModel, near, random_logits
from specdec.kv_cache import DiskCache, common_prefix

VOCAB, CONTEXT = 6, 96
LOGITS = random_logits(VOCAB, 1, scale=3)
CALLERS = st.sampled_from([None, None, "other"])
OPTIONS = st.fixed_dictionaries(
    {
        "max_tokens": st.sampled_from([1, 5, 30, None]),
        "temperature": st.sampled_from([0, 1.0]),
        "seed": st.just(1),
        "frequency_penalty": st.sampled_from([0, 0.3]),
        "draft_tokens": st.sampled_from([None, 0, 3]),
        "cache_key": CALLERS,
        "group": st.sampled_from([None, "a", "a", "b"]),
    }
)


class CountingDisk(DiskCache):
    def read(self, name):
        data = super().read(name)
        Traffic.seen["damaged files" if data is None else "files read"] += 1
        return data


class Traffic(RuleBasedStateMachine):
    target = draft = ScriptedModel
    seen = None  # how often each thing has happened, in all examples

    @initialize(
        budget=st.sampled_from([96, 128, 999]),
        sequences=st.sampled_from([1, 3]),
        tokens=st.sampled_from([4, 64]),
        block_size=st.sampled_from([4, 16]),
        disk_bytes=st.sampled_from([None, 600, 10**6, 10**6]),
    )
    def start(self, budget, sequences, tokens, block_size, disk_bytes):
        self.limits = {
            "slots": 3,
            "max_batch_sequences": sequences,
            "max_batch_tokens": tokens,
            "max_logits": tokens,
            "context_length": CONTEXT,
            "block_size": block_size,
        }
        self.budget, self.disk_bytes, self.folder = budget, disk_bytes, tempfile.TemporaryDirectory()
        self.requests, self.texts = [], [[1, 2, 3] * 15]
        self.known = {None: [], "other": []}  # the texts that each caller may have been given
        self.load()

    def load(self):
        self.disk = self.disk_bytes and CountingDisk(self.folder.name, self.disk_bytes)
        chained = {"max_chained_passes": 1 if self.draft is StatefulModel else 4}
        draft = self.draft(near(LOGITS, VOCAB, 2), VOCAB, cost=lambda *_: 0.0005, **self.limits, **chained)
        target = self.target(LOGITS, VOCAB, **self.limits)
        self.loop, self.pins = Loop(target, draft, budget=self.budget, disk=self.disk), []

    def close(self):
        loop = self.loop
        loop.drain()
        self.the_tables_are_right_and_every_block_is_counted()
        for pin in self.pins:
            loop.cache.unpin(pin)
        loop.cache.drop_ended_pins()
        assert loop.cache.available_blocks == loop.target.storage.num_blocks
        if self.disk:
            self.disk.close()
            assert sum(file.stat().st_size for file in self.files()) <= self.disk_bytes

    def files(self):
        return sorted(Path(self.folder.name).glob("*/*.block"))

    def earlier_text(self, data):
        return data.draw(st.sampled_from(self.texts))[: data.draw(st.sampled_from([0, 20, 32, 50]))]

    @rule(data=st.data(), options=OPTIONS, grammar=st.booleans(), copies=st.integers(1, 3))
    def submit(self, data, options, grammar, copies):
        """The prompt goes on from some of an earlier text."""
        earlier = self.earlier_text(data)
        for last in range(copies):
            prompt = [*earlier, last]
            request = self.loop.submit(prompt, rule=NoRepeats(VOCAB) if grammar else None, **options)
            self.requests.append((request, prompt, options, grammar))
            self.texts.append(request.sequence.tokens)
            self.known[options["cache_key"]].append(request.sequence.tokens)

    @precondition(lambda self: self.requests)
    @rule(data=st.data())
    def cancel(self, data):
        data.draw(st.sampled_from(self.requests))[0].sequence.cancelled = True

    @rule(data=st.data(), caller=CALLERS, public=st.booleans())
    def pin(self, data, caller, public):
        prompt = [*self.earlier_text(data), 0]
        if len(prompt) <= self.loop.cache.pinnable_tokens():
            self.pins.append(self.loop.pin(prompt, public, cache_key=caller))
            for key in self.known if public else [caller]:
                self.known[key].append(prompt)
            while not self.pins[-1].finish_reason:
                self.run(1)
            Traffic.seen["pins"] += 1

    @precondition(lambda self: self.pins)
    @rule()
    def unpin(self):
        self.loop.cache.unpin(self.pins.pop(0))

    @precondition(lambda self: self.disk)
    @rule(data=st.data(), damage=st.sampled_from([None, None, "cut", "flip"]), options=OPTIONS)
    def restart(self, data, damage, options):
        self.close()
        for file in self.files()[::3] if damage else ():
            content = file.read_bytes()
            file.write_bytes(content[:-3] if damage == "cut" else content[:-1] + bytes([content[-1] ^ 1]))
        self.load()
        self.submit(data, options, grammar=False, copies=1)

    @rule(rounds=st.sampled_from([1, 4, 15]))
    def run(self, rounds):
        for _ in range(rounds):
            self.loop.step()
            self.the_tables_are_right_and_every_block_is_counted()
            if self.disk:  # so that a run repeats
                self.disk.flush()

    @invariant()
    def the_tables_are_right_and_every_block_is_counted(self):
        loop = self.loop
        assert not loop.target.faults and not loop.draft.faults
        tables = [loop.cache.table(sequence) for sequence in loop.scheduler.running]
        for sequence, table in zip(loop.scheduler.running, tables, strict=True):
            count = sequence.num_computed_tokens
            assert loop.target.storage.text(table.ids, count) == sequence.tokens[:count]
        users = Counter(block for table in tables for block in table.blocks)
        assert all(block.users == count + len(block.pins) for block, count in users.items())
        assert len({block.id for block in users}) == len(users)

    def teardown(self):
        if not hasattr(self, "loop"):
            return
        self.close()
        self.folder.cleanup()
        for request, prompt, options, grammar in self.requests:
            alone = Loop(ScriptedModel(LOGITS, VOCAB, context_length=CONTEXT), warm=False).generate(
                prompt, rule=NoRepeats(VOCAB) if grammar else None, **options | {"draft_tokens": 0}
            )
            result = request.outcome
            whole = result.finish_reason == "length"
            assert whole or request.sequence.cancelled
            assert result.token_ids == alone.token_ids[: None if whole else len(result.token_ids)]
            assert [token for chunk in request.chunks for token in chunk.token_ids] == result.token_ids
            others = [
                text for text in self.known[options["cache_key"]] if text is not request.sequence.tokens
            ]
            assert result.stats.cached_tokens <= max([0, *(common_prefix(text, prompt) for text in others)])
            Traffic.seen.update(preemptions=result.stats.preemptions, reused=result.stats.cached_tokens)


@pytest.mark.parametrize(
    ("target", "draft", "examples"),
    [
        (ScriptedModel, ScriptedModel, 80),
        pytest.param(StatefulModel, StatefulModel, 80, marks=pytest.mark.long),
        (ScriptedModel, ScriptedHead, 50),
    ],
)
def test_any_traffic_gives_each_request_its_own_text(target, draft, examples, caplog):
    Traffic.target, Traffic.draft, Traffic.seen = target, draft, Counter()
    chosen = settings(
        max_examples=examples,
        stateful_step_count=14,
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],
    )
    run_state_machine_as_test(Traffic, settings=chosen)
    assert "failed" not in caplog.text
    assert Traffic.seen >= Counter(
        {"preemptions": 3, "reused": 100, "pins": 5, "files read": 10, "damaged files": 2}
    )
