"""The one validation of chat messages."""

import pytest

from specdec import InvalidRequest
from specdec.chat.templates import ChatTemplates

CALL = {"id": "1", "function": {"name": "f", "arguments": '{"a": 1}'}}


def render(messages, template="{% for m in messages %}{{ m.role }}:{{ m.content }}{% endfor %}"):
    return ChatTemplates({"default": template}, {}).render(messages, None, None)


@pytest.mark.parametrize("role", ["usr", "User", "content", "role", ""])
def test_a_mistyped_role_is_refused(role):
    template = "{% for m in messages if m['role'] == 'user' and 'content' in m %}{{ m.content }}{% endfor %}"
    with pytest.raises(InvalidRequest, match=r"messages\[0\]\.role is .* user, assistant"):
        render([{"role": role, "content": "a"}], template)


@pytest.mark.parametrize("test", ["m.role == 'ROLE'", "m['role'] in ['tool', 'ROLE']", "role == 'ROLE'"])
@pytest.mark.parametrize("role", ["ipython", "developer"])
def test_a_template_may_name_roles_of_its_own(test, role):
    template = "{% set m = messages[0] %}{% set role = m.role %}{{ TEST }}{{ m.content }}".replace(
        "TEST", test
    )
    assert render([{"role": role, "content": "a"}], template.replace("ROLE", role)) == "Truea"


def test_a_developer_is_the_system_and_parts_are_joined():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert render([{"role": "developer", "content": parts}]) == "system:a\nb"


def test_a_past_call_has_parsed_arguments_and_the_callers_message_is_unchanged():
    message = {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning_content": "Hm."}
    template = (
        "{% for m in messages %}[{{ m.content }}]{% for c in m.tool_calls %}{{ c.function.name }}"
        "{{ c.function.arguments | items | list }}{% endfor %}{{ m.reasoning_content }}{% endfor %}"
    )
    assert render([message], template) == "[]f[('a', 1)]Hm."
    assert (message["content"], CALL["function"]["arguments"]) == (None, '{"a": 1}')


def test_a_refusal_is_text_and_a_call_in_the_former_field_is_refused():
    assert render([{"role": "assistant", "content": None, "refusal": "No."}]) == "assistant:No."
    assert render([{"role": "assistant", "content": "a", "refusal": "No."}]) == "assistant:a\nNo."
    with pytest.raises(InvalidRequest, match="Give it in tool_calls"):
        render([{"role": "assistant", "content": "a", "function_call": CALL["function"]}])
