"""Jobs as in null_jobs.py, which compute real logits: the null driver runs our kernels under emulation.

A test also calls some of them itself with the provider "cpu", for results to compare with.
"""

import contextlib
import json
import sys
from unittest import mock

from scripted import generous_planner
from specdec import Engine
from specdec.backend import LoadSettings, ModelRunner, choose_provider, encoder, load_decoder, load_head
from specdec.backend.layouts import cuda_kernel
from specdec.bundle import Bundle
from specdec.kv_cache import Scorer, SequenceInput

CONTEXT = 400


def _logits(scorer, *inputs):
    scores = scorer.forward([SequenceInput(*item) for item in inputs])
    return [scores.logits(index).tolist() for index in range(len(scores.denominator))]


@contextlib.contextmanager
def _target(bundle, provider, **options):
    opened = Bundle.open(bundle)
    settings = LoadSettings(
        slots=2, context_length=CONTEXT, threads=1, cuda_kernel=provider == "cuda" or None, **options
    )
    model = load_decoder(opened, opened.manifest.target, choose_provider(provider), settings, "target")
    with contextlib.closing(model):
        yield Scorer(model), lambda: load_head(opened, model, settings)


def logits(bundle, text, provider="cuda"):
    """For the text's last three tokens: in one pass, and then one by one after a rollback."""
    with _target(bundle, provider) as (scorer, _):
        start = len(text) - 3
        scorer.prefill(0, text[:start])
        together = _logits(scorer, (0, start, text[start:], 3))
        alone = [_logits(scorer, (0, at, text[at : at + 1], 1))[0] for at in range(start, len(text))]
    return {"together": together, "alone": alone}


def launches(bundle):
    """The kernels of a pass of one token."""
    from null_jobs import KERNELS

    with _target(bundle, "cuda", graph_capture=False) as (scorer, _):
        KERNELS.value = b""
        _logits(scorer, (0, 0, [5], 1))
    return [line.split()[-1] for line in KERNELS.value.decode().splitlines()]


def head_logits(bundle, texts, provider="cuda"):
    """What the head scores for two texts at once: in three steps, or else in one block of masks."""
    with _target(bundle, provider) as (target, load):
        model, head = load()
        with contextlib.closing(model):
            scorer, found = Scorer(model, target=target), []
            for slot, text in enumerate(texts):
                target.prefill(slot, text)
                scorer.prefill(slot, [head.context_offset] * len(text) if head.block else text[1:])
            if head.block:
                block = [7] + [head.mask_token] * (head.block - 1)
                for slot, text in enumerate(texts):
                    found += _logits(scorer, (slot, len(text), block, head.block))
                    if head.condition:  # one more row starts with the best score after two draft tokens
                        scores = scorer.forward([SequenceInput(slot, len(text), block, head.block)])
                        rescored = head.condition(scores, range(1, head.block), 1.0)([7, 8, 9])
                        found.append([*rescored.top_logits[0, :1].tolist(), *found[-1][1:]])
            for step in range(0 if head.block else 3):
                found += _logits(
                    scorer, *((n, len(text) - 1 + step, [7 + step], 1) for n, text in enumerate(texts))
                )
    return found


def requests(bundle, batches, **load):
    """A batch is prompts and the options that they share. All go to one engine, in turn."""
    passes, forward = [], ModelRunner.forward
    kept, keep = [], ModelRunner.keep

    def noting(model, batch, *arguments, **options):
        passes.append((len(batch.slots), batch.chained, len(batch.tokens) - sum(batch.lengths)))
        return forward(model, batch, *arguments, **options)

    def keeping(model, slot, branch, table):
        kept.append(len(branch))
        keep(model, slot, branch, table)

    def answer(prompts, options):
        passes.clear()
        kept.clear()
        if "logit_bias" in options:  # JSON has made text of its keys
            options["logit_bias"] = {int(token): bias for token, bias in options["logit_bias"].items()}
        results = engine.generate_batch(prompts, ignore_eos=True, **options)
        sequences, chained, branch_tokens = zip(*passes, strict=True)
        return {
            "tokens": [result.token_ids for result in results],
            "drafted": sum(result.stats.drafted for result in results),
            "accepted": sum(result.stats.accepted for result in results),
            "cached": [result.stats.cached_tokens for result in results],
            "most sequences": max(sequences),
            "chained passes": sum(chained),
            "branch tokens": sum(branch_tokens),
            "kept branches": list(kept),
        }

    with (
        generous_planner(depth=3, rows=7),  # for a request that does not fix the length of its drafts
        mock.patch.object(ModelRunner, "keep", keeping),
        mock.patch.object(ModelRunner, "forward", noting),
        Engine.load(
            bundle, provider="cuda", cuda_kernel=True, max_context=CONTEXT, max_sequences=3, **load
        ) as engine,
    ):
        return {name: answer(*batch) for name, batch in batches.items()}


def image_logprobs(bundle, chat, provider="cuda"):
    """The encoder is first opened for the provider. The null driver cannot compute it, so the CPU does."""
    opening = encoder.open_encoder_session

    def on_the_cpu(bundle, stored, outline, own, *rest):
        opening(bundle, stored, outline, own, *rest)
        return opening(bundle, stored, outline, choose_provider("cpu"), *rest)

    with (
        mock.patch.object(encoder, "open_encoder_session", on_the_cpu),
        Engine.load(bundle, provider=provider, max_context=CONTEXT, max_sequences=2, threads=1) as engine,
    ):
        results = [engine.generate(prompt, max_tokens=1, logprobs=5) for prompt in (chat, "Then a text")]
        return [logprob for result in results for _, logprob in result.logprobs[0].top]


def _run(job, widths=(1, 8, 48), **arguments):
    """Each further width brings kernels to compile, and passes to emulate at load. None takes them all."""
    with mock.patch.object(cuda_kernel, "WIDTHS", tuple(widths or cuda_kernel.WIDTHS)):
        return globals()[job](**arguments)


if __name__ == "__main__":
    import built_in_operators

    built_in_operators.register()
    print(json.dumps([_run(**job) for job in json.loads(sys.argv[1])]))
