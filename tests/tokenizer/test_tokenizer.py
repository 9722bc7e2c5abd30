"""Ids and chat prompts are transformers' own."""

import json

import pytest
import tokenizers
from transformers import AutoTokenizer

import vocabularies
from specdec.errors import BundleError, InvalidRequest
from specdec.tokenizer import TextStream, Tokenizer

TEXTS = ["The ferry", "  two spaces\n\n", "naïve 😀 港", "a</s>b <s> c<extra> d", ""]
CHAT = [
    {"role": "system", "content": "Be brief. "},
    {"role": "user", "content": "<b>Où</b> & when? 😀"},
    {"role": "assistant", "content": "At seven."},
    {"role": "user", "content": "Thanks"},
]
TOOLS = [
    {"type": "function", "function": {"name": "när", "description": "<a> & 'b'", "parameters": {"z": 1}}}
]

# A template that dropped a message, the tools or an argument would not render as in transformers.
EVERYTHING = "{{ enable_thinking }}{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}"
TEMPLATES = {
    "writes its own BOS": "{{ bos_token }}{% for m in messages %}[{{ m['role'] }}] "
    "{{ m.content.strip() + eos_token }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}",
    "white space": "{% for m in messages %}\n    {% if m.role != 'system' %}\n  {{ m.content | trim }}\n"
    "    {% endif %}\n{% endfor %}\n",
    "tojson": "{{ tools | tojson }}{{ tools[0] | tojson(indent=4) }}"
    "{{ tools | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}",
    "loop controls": "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m.content }}"
    "{{ loop.length }}{{ loop.nextitem.role }}{% if loop.index == 3 %}{% break %}{% endif %}{% endfor %}",
    "generation tag": "{% set x = 1 %}{% for m in messages %}{% generation %}{% set x = 2 %}{{ m.content }}"
    "{% endgeneration %}{{ x }}{% endfor %}",
    "date": "{{ strftime_now('%Y') | length }} {{ strftime_now is defined }} {{ documents is none }}",
    "namespace": "{% set ns = namespace(last=-1, text='') %}{% for m in messages[::-1] %}"
    "{% set ns.last = (messages | length - 1) - loop.index0 %}{% set ns.text = ns.text ~ m.role ~ ns.last %}"
    "{% endfor %}{{ ns.text }}",
    "macros": "{% macro show(v) %}{% if v is mapping %}{% for k, x in v | items %}{{ k }}={{ show(x) }};"
    "{% endfor %}{% else %}{{ v }}{% endif %}{% endmacro %}{{ show(tools[0]) }}"
    "{% set block %}a{{ 1 + 2 * 3 % 4 }}{% endset %}{{ block }}{% filter upper %}b{% endfilter %}",
    "filters": "{{ messages | selectattr('role', 'eq', 'user') | map(attribute='content') | join(', ') }}"
    "{{ messages | map(attribute='role') | map('upper') | unique | list }}{{ 'a\nb' | indent(2) }}"
    "{{ missing | default('none') }}{{ 'a-b' | replace('-', '+') }}{% set a, b = 'x y'.split() %}{{ b }}"
    "{{ '%s: %03d' % ('n', 7) }}{{ '{}: {:>4}'.format('n', 7) }}{{ '|'.join(['a', 'b']) }}{{ '-' * 3 }}"
    "{{ {'a': (1, 2)} }}{% for k, v in tools[0].items() %}{{ k }}{% endfor %}",
    "variables": "{{ unk_token }}{{ pad_token is defined }}{{ additional_special_tokens }}"
    "{{ enable_thinking }}",
}


def both(folder):
    return Tokenizer.load(folder), AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("family", vocabularies.FAMILIES)
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"split_special_tokens": True},
        {"additional_special_tokens": ["<extra>"]},
        {"added_tokens_decoder": {"900": {"content": "<extra>", "lstrip": True, "special": False}}},
        {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": False, "add_eos_token": True},
        {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True},
    ],
    ids=str,
)
def test_ids_and_text_equal_transformers(tmp_path, family, config):
    ours, theirs = both(vocabularies.save(tmp_path, family, **config))
    assert ours.vocab_size == len(theirs)
    for text in TEXTS:
        ids = ours.encode(text)
        assert ids == theirs.encode(text)
        assert ours.encode(text, add_special_tokens=False) == theirs.encode(text, add_special_tokens=False)
        for skip in (True, False):
            assert ours.decode(ids, skip_special_tokens=skip) == theirs.decode(ids, skip_special_tokens=skip)


def test_a_long_text_gets_the_same_ids(tmp_path):
    ours, theirs = both(vocabularies.save(tmp_path))
    text = vocabularies.TEXT * 200
    assert ours.encode(text) == theirs.encode(text)
    assert len(text) <= len(ours.encode(text)) * ours.max_token_length


def test_stored_truncation_and_padding_are_off(tmp_path):
    path = vocabularies.save(tmp_path) / "tokenizer.json"
    texts = ("a", vocabularies.TEXT)
    expected = [Tokenizer.load(tmp_path).encode(text) for text in texts]
    backend = tokenizers.Tokenizer.from_file(str(path))
    backend.enable_truncation(8)
    backend.enable_padding(length=8)
    backend.save(str(path))
    assert [Tokenizer.load(tmp_path).encode(text) for text in texts] == expected


@pytest.mark.parametrize("name", TEMPLATES)
def test_templates_render_as_in_transformers(tmp_path, name):
    unknown = {"__type": "AddedToken", "content": "<unk>"}
    config = {
        "chat_template": TEMPLATES[name] + EVERYTHING,
        "unk_token": unknown,
        "additional_special_tokens": ["<extra>"],
    }
    ours, theirs = both(vocabularies.save(tmp_path, "sentencepiece", **config))
    expected = theirs.apply_chat_template(
        CHAT, tools=TOOLS, add_generation_prompt=True, enable_thinking=False
    )
    assert ours.encode_chat(CHAT, tools=TOOLS, template_args={"enable_thinking": False}) == expected
    assert expected.count(vocabularies.BOS) == (name == "writes its own BOS")


@pytest.mark.parametrize("in_files", [False, True])
def test_named_templates(tmp_path, in_files):
    sources = {"default": "plain", "tool_use": "with tools", "rag": "sources"}
    sources = {name: source + EVERYTHING for name, source in sources.items()}
    if in_files:
        vocabularies.save(tmp_path, chat_template="outdated")
        (tmp_path / "additional_chat_templates").mkdir()
        for name, source in sources.items():
            path = "chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"
            (tmp_path / path).write_text(source)
    else:
        vocabularies.save(tmp_path, chat_template=[{"name": n, "template": t} for n, t in sources.items()])
    ours, theirs = both(tmp_path)
    assert ours.has_chat_template and ours.takes_tools
    assert ours.render_chat(CHAT) == theirs.apply_chat_template(CHAT, tokenize=False)
    assert ours.render_chat(CHAT).startswith("plain")
    assert ours.render_chat(CHAT, tools=TOOLS) == theirs.apply_chat_template(CHAT, TOOLS, tokenize=False)
    assert ours.render_chat(CHAT, template_args={"chat_template": "rag"}).startswith("sources")
    with pytest.raises(InvalidRequest, match="no chat template named"):  # a request cannot bring its own
        ours.render_chat(CHAT, template_args={"chat_template": "{{ 1 }}"})


def test_the_word_tools_in_a_template_is_not_the_variable(tmp_path):
    assert not Tokenizer.load(vocabularies.save(tmp_path, chat_template="You have no tools.")).takes_tools


@pytest.mark.parametrize(
    ("messages", "options", "reason"),
    [
        ([], {}, "list of messages"),
        (CHAT * 6000, {}, "at most 20000"),
        (["hello"], {}, "list of messages"),
        ([{"content": "hello"}], {}, r"messages\[0\] needs a role"),
        ([CHAT[0], {"role": "user", "content": 5}], {}, r"messages\[1\] needs a content"),
        ([{"role": "user"}], {}, "needs a content"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, "cannot read an image"),
        ([{"role": "user", "content": [{"type": "audio"}]}], {}, "neither text nor an image"),
        ([{"role": "user", "content": "a\ud83d"}], {}, "lone surrogate"),
        ([{"role": "cook", "content": "a"}], {}, r"No cooks \[2J here"),
        (CHAT, {"tools": ["search"]}, "tools must be"),
        (CHAT, {"template_args": {1: 2}}, "template_args must be"),
        (CHAT, {"template_args": {"messages": []}}, "cannot set 'messages'"),
    ],
)
def test_bad_messages_are_refused(tmp_path, messages, options, reason):
    template = (
        "{% for m in messages %}{% if m.role == 'cook' %}{{ raise_exception('No cooks\x1b[2J\nhere') }}"
        "{% endif %}{{ m.content + ' ' }}{% endfor %}"
    )
    with pytest.raises(InvalidRequest, match=reason):
        Tokenizer.load(vocabularies.save(tmp_path, chat_template=template)).encode_chat(messages, **options)


def test_raw_prompts_need_no_working_template(tmp_path):
    with pytest.raises(InvalidRequest, match="no chat template"):
        Tokenizer.load(vocabularies.save(tmp_path)).encode_chat(CHAT)
    tokenizer = Tokenizer.load(vocabularies.save(tmp_path, chat_template="{% for %}"))
    assert tokenizer.decode(tokenizer.encode("ferry")) == "ferry"
    with pytest.raises(BundleError, match="template is broken"):
        tokenizer.encode_chat(CHAT)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", "{"),
        ("tokenizer_config.json", "[]"),
        ("tokenizer_config.json", json.dumps({"chat_template": [1]})),
        ("tokenizer_config.json", json.dumps({"added_tokens_decoder": {"x": {}}})),
    ],
)
def test_a_damaged_tokenizer_is_a_bundle_error(tmp_path, name, content):
    (vocabularies.save(tmp_path) / name).write_text(content)
    with pytest.raises(BundleError, match="Cannot load the tokenizer"):
        Tokenizer.load(tmp_path)


def test_tokenizers_agree_if_only_added_tokens_differ(tmp_path):
    plain = vocabularies.tokenizer()
    assert plain.agrees_with(
        Tokenizer.load(vocabularies.save(tmp_path, additional_special_tokens=["<extra>"]))
    )
    assert not plain.agrees_with(vocabularies.tokenizer(size=300))
    assert not plain.agrees_with(vocabularies.tokenizer("metaspace"))


@pytest.mark.hub
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_real_tokenizers(tmp_path, model):
    AutoTokenizer.from_pretrained(model).save_pretrained(tmp_path)
    ours, theirs = both(tmp_path)
    for text in [*TEXTS, vocabularies.TEXT]:
        ids = ours.encode(text)
        stream = TextStream(ours, [])
        assert ids == theirs.encode(text)
        assert "".join(map(stream.push, ids)) + stream.flush() == theirs.decode(ids, skip_special_tokens=True)
    if theirs.chat_template:
        assert ours.encode_chat(CHAT) == theirs.apply_chat_template(CHAT, add_generation_prompt=True)
