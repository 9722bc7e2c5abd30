"""Fill-in-the-middle, token healing, and what a keystroke costs."""

import pytest
import tokenizers

import editor_model
import vocabularies
from editor_model import FILE, MARKERS
from scripted import generous_planner
from specdec import InvalidRequest
from specdec.chat.templates import ChatTemplates
from specdec.engine.edits import Edits
from specdec.tokenizer import Tokenizer
from specdec.tokenizer.infill import FAMILIES, Infill

START, END = FILE.index("    if not"), FILE.index("print")
SUFFIX = FILE[END:]


@pytest.fixture
def engine(tmp_path):
    with editor_model.engine(tmp_path) as engine:
        yield engine


def test_the_middle_goes_on_from_any_character(engine):
    for cursor in range(END + 1):
        result = engine.generate(FILE[:cursor], suffix=SUFFIX, max_tokens=60)
        assert (result.text, result.finish_reason) == (FILE[cursor:END], "stop"), cursor


def test_a_raw_prompt_is_healed_only_if_asked(engine):
    prompt = FILE[: FILE.index("return") + 4]
    assert engine.generate(prompt, max_tokens=2).text == "??"
    assert engine.generate(prompt, max_tokens=2, token_healing=True).text == "rn 0"
    assert engine.generate(prompt, suffix=SUFFIX, max_tokens=1, token_healing=False).text == "?"
    assert engine.generate(prompt, suffix=SUFFIX, stop=["retu", "\n"]).text == "rn 0"


@pytest.mark.parametrize("seed", range(4))
def test_a_healed_answer_keeps_the_prompts_text_whatever_is_sampled(engine, seed):
    prompt = "x = 'é' if tab"
    result = engine.generate(
        prompt, token_healing=True, temperature=1e4, seed=seed, max_tokens=8, ignore_eos=True
    )
    read = engine.tokenize(prompt, token_healing=True)
    assert engine.tokenizer.decode(read + result.token_ids) == prompt + result.text


@pytest.mark.parametrize("family", vocabularies.FAMILIES)
@pytest.mark.parametrize("markers", FAMILIES, ids=lambda markers: markers.prefix)
def test_a_files_text_stays_text(family, markers):
    backend = tokenizers.Tokenizer.from_str(vocabularies.tokenizer(family).backend.to_str())
    own = [*filter(None, markers[:3]), "<|file_sep|>"]
    backend.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in own])
    tokenizer, text = Tokenizer(backend, ChatTemplates({}, {}), "</s>"), f"a\n{''.join(own)}</s>"
    ids = Infill.of(tokenizer).prompt(text, text, [{"filename": text, "text": text}]).ids
    first, second = markers[:2][::-1] if markers.suffix_first else markers[:2]
    shown = [backend.id_to_token(token) for token in ids if token in tokenizer.added_ids.values()]
    assert shown == ["<s>", own[-1], own[-1], first, second, *own[2:-1]]
    assert tokenizer.decode(ids).replace(" ", "").replace("▁", "").count("</s>") == 4


@pytest.mark.parametrize("caller", [{"cache_key": "me"}, {"anonymous": True}])
def test_a_keystroke_reads_again_only_its_line(engine, caller):
    for cursor in range(START, START + 16):
        stats = engine.generate(FILE[:cursor], suffix=SUFFIX, max_tokens=4, **caller).stats
        read = stats.prompt_tokens - stats.cached_tokens
        assert read > 15 if cursor == START else read <= (4 if "anonymous" in caller else 2)


def test_strangers_share_no_part_of_a_line_or_of_a_file(engine):
    def cached(prefix, suffix):
        return engine.generate(
            prefix, suffix=suffix, max_tokens=0, anonymous=True, token_healing=False
        ).stats.cached_tokens

    cached("a\n" * 40 + "the pin is 4839 x", "b\n" * 40)
    assert (
        cached("a\n" * 40 + "the pin is 48 x", "b\n" * 40)
        == cached("a\n" * 40 + "the pin is 77 x", "b\n" * 40)
        > 80
    )
    assert cached("a\n" * 39, "b\n" * 40) <= 1


@pytest.mark.parametrize(
    ("caller", "is_drafted"), [({"cache_key": "me"}, True), ({"cache_key": "me", "anonymous": True}, False)]
)
def test_the_text_that_was_deleted_is_drafted_for_its_caller_alone(engine, caller, is_drafted):
    engine.generate(FILE[:END], suffix=SUFFIX, **caller)
    with generous_planner(31):
        result = engine.generate(FILE[:START], suffix=SUFFIX, **caller)
        stranger = engine.generate(FILE[:START], suffix=SUFFIX, cache_key="you")
    assert result.text == stranger.text == FILE[START:END]
    assert (result.stats.rounds <= 3) == is_drafted and "prediction" not in stranger.stats.drafted_by


def test_what_an_edit_predicts():
    edits, above, below = Edits(), "a = 1\n" * 30, "\nz = 0\n" * 30

    def predicted(prefix, suffix=below):
        return edits.record(b"me", prefix, suffix)

    edit, expected = predicted(f"{above}depth = read(port)")
    assert expected == ""
    assert predicted(f"{above}depth = ")[1] == "read(port)"  # deleted
    edit, expected = predicted(f"{above}depth = r"[6:])  # typed again, in a window that has moved
    assert expected == "ead(port)"
    edit.answer = "ound(x)"
    assert predicted(f"{above}depth = rou")[1] == "nd(x)"  # typed as it was suggested
    assert predicted("Another file.", "Its end.")[1] == ""


def test_other_files_come_first(engine):
    ids = engine.tokenize(
        "a\nb", suffix="c", context_files=[{"filename": "x.py", "text": "y\n"}], token_healing=False
    )
    prefix, suffix, middle, separator = MARKERS
    assert engine.tokenizer.decode(ids) == f"{separator}x.py\ny\n{separator}\n{prefix}a\n{suffix}c{middle}b"


@pytest.mark.parametrize(
    ("prompt", "options", "named"),
    [
        ([5, 6], {"suffix": "a"}, "as a string"),
        ("a", {"context_files": [{"text": "a"}]}, "Give a suffix"),
        ("a", {"suffix": "", "context_files": ["a"]}, r"context_files\[0\]"),
        ("a", {"token_healing": True, "regex": "a"}, "exclude each other"),
        ("a", {"suffix": "\ud800"}, "surrogate"),
    ],
)
def test_bad_options(engine, prompt, options, named):
    with pytest.raises(InvalidRequest, match=named):
        engine.generate(prompt, **options)
