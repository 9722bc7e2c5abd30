"""What a pass costs, and what speculation gains."""

import time
from collections.abc import Iterator

from specdec.backend import ModelRunner
from specdec.backend.layouts.optimum import OptimumLayout
from specdec.doctor.finding import Finding
from specdec.engine import Engine
from specdec.kv_cache import Scorer, SequenceInput
from specdec.options import Prompt
from specdec.results import Result

WIDTHS = (1, 2, 3, 5, 8, 16)
PAST = 128
NEW_TOKENS = 48
PROMPTS = (
    "Explain why the sea is salty.",
    "Write a Python function that counts the words in a file.",
    "Correct the spelling: The libary opens at nine and closes at six, exept on Sundays, when it stays shut.",
)


def check_costs(scorer: Scorer[ModelRunner], text: list[int], role: str) -> Iterator[Finding]:
    """The best of three passes at each width, over a short past."""
    model = scorer.model
    tokens = (text * (PAST + 16))[: min(PAST + 16, model.context_length)]
    past = max(len(tokens) - 16, 0)
    for start in range(0, past, 8):
        scorer.forward([SequenceInput(0, start, tokens[start : min(start + 8, past)], 0)])
    costs = {}
    for width in (w for w in WIDTHS if w <= min(model.max_logits, model.max_rollback, len(tokens))):
        item = SequenceInput(0, past, tokens[past : past + width], width, settled=past)
        times = []
        for _ in range(4):  # the first also allocates and captures
            begin = time.perf_counter()
            scorer.forward([item])
            times.append(time.perf_counter() - begin)
        costs[width] = round(1000 * min(times[1:]), 3)
    summary = f"{' / '.join(f'{c:.3g}' for c in costs.values())} ms at widths {' / '.join(map(str, costs))}"
    yield Finding(f"{role} cost", "ok", summary, {"milliseconds": costs, "past": past})

    if not isinstance(model.layout, OptimumLayout) and not model.provider.on_host and len(tokens) > past + 1:
        meter, width = model.meter, min(5, len(tokens) - past - 1)
        scorer.forward([SequenceInput(0, past, tokens[past : past + width], width)])
        before = meter.uploaded, meter.downloaded
        scorer.forward([SequenceInput(0, past + 1, tokens[past + 1 : past + 1 + width], width)])
        up, down = meter.uploaded - before[0], meter.downloaded - before[1]
        summary = f"{up} bytes to the device and {down} back in a pass of {width} tokens"
        yield Finding(f"{role} traffic", "ok", summary, {"width": width, "uploaded": up, "downloaded": down})


def check_speculation(engine: Engine) -> Iterator[Finding]:
    forced = next(name for name in ("draft", "head", "lookup") if name in engine.drafters)
    plain: list[Result] = []
    planned: list[Result] = []
    differing = 0
    for text in PROMPTS:
        prompt: Prompt = [{"role": "user", "content": text}] if engine.tokenizer.has_chat_template else text
        ids = engine.tokenize(prompt)[: max(engine.context_length // 2, 1)]
        limit = min(NEW_TOKENS, engine.context_length - len(ids))
        plain.append(engine.generate(ids, max_tokens=limit, temperature=0, speculate="off"))
        planned.append(engine.generate(ids, max_tokens=limit, temperature=0, speculate="auto"))
        # The planner may choose not to draft at all, which would prove nothing.
        fixed = engine.generate(ids, max_tokens=limit, temperature=0, speculate=forced, draft_tokens=4)
        differing += not plain[-1].token_ids == planned[-1].token_ids == fixed.token_ids

    data = {"prompts": len(PROMPTS), "differing": differing, "reproducible": engine.reproducible}
    if not differing:
        yield Finding("same tokens", "ok", f"with and without speculation, on {len(PROMPTS)} prompts", data)
    else:
        summary = f"speculation changed the text of {differing} of {len(PROMPTS)} prompts"
        yield Finding("same tokens", "failure" if engine.reproducible else "warning", summary, data)

    off, on = _rate(plain), _rate(planned)
    if off and on:
        summary = f"{on / off:.2f}x: {on:.1f} tokens a second, against {off:.1f} with speculation off"
        figures = {"speed_up": on / off, "tokens_per_second": on, "plain_tokens_per_second": off}
        yield Finding("speed-up", "ok" if on >= 0.9 * off else "warning", summary, figures)


def _rate(results: list[Result]) -> float:
    """Tokens a second, over all the answers."""
    timed = [(len(r.token_ids) - 1, r.stats.tokens_per_second) for r in results if r.stats.tokens_per_second]
    seconds = sum(count / rate for count, rate in timed)
    return sum(count for count, _ in timed) / seconds if seconds else 0.0
