"""A file that replaces the bundle's chat template."""

import json

import pytest

import vocabularies
from chats import say
from specdec import BundleError
from specdec.tokenizer import Tokenizer

TEMPLATE = '{% for m in messages %}\n"é" {{ m.content }}\n{% endfor %}\n'
NAMED = [
    {"name": "default", "template": TEMPLATE},
    {"name": "rag", "template": "R {{ messages[0].content }}"},
]


@pytest.fixture
def load(tmp_path):
    folder = vocabularies.save(tmp_path / "tokenizer", chat_template="old")

    def load(name, text, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return Tokenizer.load(folder, tmp_path / name)

    return load


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("chat.jinja", TEMPLATE),
        ("chat_template.json", json.dumps({"chat_template": TEMPLATE}, indent=2)),
        ("tokenizer_config.json", json.dumps({"eos_token": "</s>", "chat_template": NAMED}, indent=2)),
        ("saved.txt", json.dumps({"chat_template": TEMPLATE})),
        ("quoted.jinja", json.dumps(TEMPLATE)),
    ],
    ids=lambda value: value[:22],
)
def test_each_kind_of_file_gives_its_template(load, name, text, encoding, newline):
    assert load(name, text.replace("\n", newline), encoding).render_chat(say("a")) == '"é" a\n'


def test_named_templates_keep_their_names(load):
    ours = load("tokenizer_config.json", json.dumps({"chat_template": NAMED}))
    assert ours.render_chat(say("a"), template_args={"chat_template": "rag"}) == "R a"


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("chat.jinja", "{% if", "template is broken"),
        ("chat.jinja", "", "does not print a user's message"),
        ("system.txt", "You are a pirate.", "does not print a user's message"),
        ("chat.jinja", "{{ messages | length }}", "does not print a user's message"),
        ("chat.jinja", "{{ prompt.strip() }}", "does not print a user's message"),
        ("Modelfile", "{{ .Prompt }}", "template is broken"),
        ("tokenizer_config.json", '{"eos_token": "</s>"}', "has no chat_template"),
        ("chat_template.json", '{"chat_template": 1}', "not text"),
        ("chat_template.json", TEMPLATE, "Cannot read a chat template"),
        ("cut.txt", '{"chat_template": "{{ messages[0].content }}', "Cannot read a chat template"),
        (
            "chat_template.json",
            json.dumps({"chat_template": [NAMED[0], {"name": "b", "template": "{%"}]}),
            "broken",
        ),
    ],
)
def test_any_other_file_is_refused_at_load(load, name, text, cause):
    with pytest.raises(BundleError, match=cause):
        load(name, text)


def test_a_template_that_needs_an_argument_loads(load):
    ours = load("chat.jinja", "{{ persona.strip() }}: {{ messages[0].content }}")
    assert ours.render_chat(say("a"), template_args={"persona": "b"}) == "b: a"
