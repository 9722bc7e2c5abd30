"""The markup of DeepSeek's, Kimi's and MiniMax's calls. The chat template shows which generation it is."""

from dataclasses import replace

from specdec.chat.parsers.marked import MarkedCalls
from specdec.chat.parsers.markup import INDEX, TYPE, Markup, Tags

DSML = "｜DSML｜"
KIMI_3_SIGN = "<|end_of_msg|>"

_DEEPSEEK_3_1 = Markup(
    opener="<｜tool▁calls▁begin｜>",
    before_first="<｜tool▁call▁begin｜>",
    after_name="<｜tool▁sep｜>",
    after_arguments="<｜tool▁call▁end｜>",
    before_next="<｜tool▁call▁begin｜>",
    closer="<｜tool▁calls▁end｜>",
)
_DEEPSEEK_3 = replace(
    _DEEPSEEK_3_1,
    before_first="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    after_name="\n```json\n",
    after_arguments="\n```<｜tool▁call▁end｜>",
    before_next="\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
)
_KIMI_2 = Markup(
    opener="<|tool_calls_section_begin|>",
    before_first="<|tool_call_begin|>functions.",
    after_name=f":{INDEX}<|tool_call_argument_begin|>",
    after_arguments="<|tool_call_end|>",
    before_next="<|tool_call_begin|>functions.",
    closer="<|tool_calls_section_end|>",
)
_KIMI_3 = Markup(
    opener="<|close|>response<|sep|><|open|>tools<|sep|>",
    before_first='<|open|>call tool="',
    after_name=f'" index="{INDEX}"<|sep|>',
    after_arguments="<|close|>call<|sep|>",
    before_next='<|open|>call tool="',
    closer="<|close|>tools<|sep|><|close|>message<|sep|>",
    tags=Tags(
        before_key='<|open|>argument key="',
        before_string='" type="string"<|sep|>',
        before_other=f'" type="{TYPE}"<|sep|>',
        after_value="<|close|>argument<|sep|>",
    ),
)


def _invocations(section: str, prefix: str = "", string: str = "", other: str = "") -> Markup:
    """`<invoke name="f"><parameter name="k">1</parameter></invoke>`, in a section's tags."""
    return Markup(
        opener=f"<{section}>",
        before_first=f'\n<{prefix}invoke name="',
        after_name='">',
        after_arguments=f"\n</{prefix}invoke>",
        before_next=f'\n<{prefix}invoke name="',
        closer=f"\n</{section}>",
        tags=Tags(f'\n<{prefix}parameter name="', f'"{string}>', f'"{other}>', f"</{prefix}parameter>"),
    )


class DeepSeekCalls(MarkedCalls):
    def __init__(self, template: str) -> None:
        if DSML in template:  # from V3.2 on
            section = "function_calls" if "function_calls" in template else "tool_calls"
            super().__init__(_invocations(DSML + section, DSML, ' string="true"', ' string="false"'))
        else:
            super().__init__(_DEEPSEEK_3 if "```json" in template else _DEEPSEEK_3_1)


class KimiCalls(MarkedCalls):
    def __init__(self, template: str) -> None:
        super().__init__(_KIMI_3 if KIMI_3_SIGN in template else _KIMI_2)

    def call_id(self, name: str, index: int) -> str | None:
        """K2's template prints a call's id where the model writes the tool's name."""
        return f"functions.{name}:{index}" if self.markup is _KIMI_2 else None


class MiniMaxCalls(MarkedCalls):
    def __init__(self, template: str) -> None:
        super().__init__(_invocations("minimax:tool_call"))
