"""A bundle's template cannot run code, loop for ever or use up the memory."""

import tracemalloc

import pytest

from specdec.chat import sandbox
from specdec.chat.templates import ChatTemplates
from specdec.errors import BundleError, InvalidRequest

CHAT = [{"role": "user", "content": "Hello"}]
BIG = "{% set big = 'a' * 1000000 %}"


def render(source, messages=CHAT):
    return ChatTemplates({"default": source}, {}).render(messages, None, None)


def doubling(start, step):
    loop = f"{{% for i in range(99) %}}{{% set n.x = {step} %}}{{% endfor %}}"
    return f"{{% set n = namespace(x={start}) %}}{loop}"


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ (messages | attr('__class__')).__base__ }}",
        "{{ '{0.__class__.__base__}'.format(messages) }}",
        "{{ messages.clear() }}",
        "{% include 'tokenizer.json' %}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
    ],
)
def test_python_and_files_are_out_of_reach(source):
    with pytest.raises(InvalidRequest):
        render(source)
    assert len(CHAT) == 1


@pytest.mark.parametrize(
    "source",
    [
        "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{% set r = range(99999) %}{% for a in r %}{% for b in r if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% for a in [1, 2] recursive %}{% if loop.depth < 60 %}{{ loop([1, 2]) }}{% endif %}{% endfor %}",
        "{% set r = range(50000) | list %}{{ r | reject('in', r) | list | length }}",
    ],
)
def test_endless_work_is_stopped(source, monkeypatch):
    monkeypatch.setattr(sandbox, "SECONDS", 0.1)
    with pytest.raises(InvalidRequest, match="runs for too long"):
        render(source)


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' * 10**9 }}",
        "{{ 10**8 * [0] }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a'.ljust(10**9) }}",
        "{{ 'a' | center(width=10**9) }}",
        "{{ ['a'] | map('center', 10**9) | first }}",
        "{{ [1] | batch(10**8, 0) | first }}",
        "{{ '%999999999s' % 1 }}",
        "{{ '%*s' | format(10**9, 1) }}",
        "{{ '{:999999999}'.format(1) }}",
        "{{ '{:{}{}}'.format(1, 99999, 9999) }}",
        "{{ [[1]] | tojson(indent=10**9) }}",
        "{{ ('\n' * 1000) | indent(10**6, blank=true) }}",
        "{{ ('\t' * 1000).expandtabs(10**6) }}",
        "{{ strftime_now('%9999Y' * 100000) }}",
        BIG + "{{ big[:1000].replace('a', big) }}",
        BIG + "{{ big[:1000] | replace('', new=big) }}",
        BIG + "{{ big[:1000].translate({97: big}) }}",
        BIG + "{{ big.join(range(1000) | map('string')) }}",
        BIG + "{{ range(1000) | join(big) }}",
        BIG + "{{ range(1000) | map(attribute='x', default=big) | join }}",
        BIG + "{{ ('{0}' * 1000).format(big) }}",
        BIG + "{% for i in range(1000) %}{{ big }}{% endfor %}",
        BIG + "{% set all %}{% for i in range(1000) %}{{ big[1:] }}{% endfor %}{% endset %}",
        BIG + "{{ big" + " ~ big" * 1000 + " }}",
        doubling("'a'", "n.x + n.x"),
        doubling("'a'", "n.x ~ n.x"),
        doubling("1", "[n.x, n.x]") + "{{ n.x }}",
        doubling("1", "dict(a=n.x, b=n.x)") + "{{ n.x }}",
        doubling("3", "n.x * n.x"),
    ],
    ids=lambda source: source[-70:],
)
def test_huge_values_are_refused_before_they_are_made(source, monkeypatch):
    monkeypatch.setattr(sandbox, "TOTAL", 16 << 20)
    tracemalloc.start()
    try:
        with pytest.raises(InvalidRequest, match="template was stopped"):
            render(source)
        assert tracemalloc.get_traced_memory()[1] < 40 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "source", ["a" * 300_000, "{{ " + "(" * 5000 + " }}", "{% if 1 %}" * 150 + "{% endif %}" * 150]
)
def test_a_template_too_large_to_compile_is_named(source):
    with pytest.raises(BundleError, match="template is broken"):
        render(source)


def test_a_long_chat_fits_the_budget():
    messages = [{"role": "user", "content": "word " * 400} for _ in range(2000)]
    source = (
        "{% for m in messages %}{% if messages | length > loop.index0 and messages[1:] %}"
        "{{ m.role + ': ' + m.content.replace('word', 'term') | trim }}{% endif %}{% endfor %}"
    )
    assert render(source, messages) == ("user: " + ("term " * 400).strip()) * 2000
