"""For each chat template in a folder: the form of its calls, and whether an agent's chats reach its model.

python -m tools.checks.chat_templates FOLDER

llama.cpp has such a folder, models/templates. It exits with 1 if a template that takes tools refuses a chat.
"""

from pathlib import Path
from typing import Any

import click

from specdec.bench.summary import table
from specdec.chat.efforts import REASONING_EFFORTS
from specdec.chat.templates import ChatTemplates
from specdec.errors import SpecdecError
from specdec.files import read_text

Json = dict[str, Any]

PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = [
    {"type": "function", "function": {"name": "read", "description": "Show a file.", "parameters": PATH}}
]
PICTURE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]


def say(role: str, text: str = "Go on.") -> Json:
    return {"role": role, "content": text}


def step(*results: Any, text: str = "") -> list[Json]:
    """The assistant's calls, one for each result, and those results."""
    function = {"name": "read", "arguments": '{"path": "a.py"}'}
    calls = [{"id": f"call_{i}", "type": "function", "function": function} for i in range(len(results))]
    answers = [
        {"role": "tool", "tool_call_id": f"call_{i}", "content": each} for i, each in enumerate(results)
    ]
    return [say("assistant", text) | {"tool_calls": calls}, *answers]


OPENING = [say("system", "Be brief."), say("user", "Mend a.py.")]
CHATS: dict[str, tuple[list[Json], list[Json], str | None]] = {
    "two steps": ([*OPENING, *step("x = 1", "y = 2", text="I will look."), *step("z = 3")], TOOLS, None),
    "a late system message": ([*OPENING, *step("x = 1"), say("developer"), say("user")], TOOLS, None),
    "two users in a row": ([*OPENING, say("user")], TOOLS, None),
    "a user after a result": ([*OPENING, *step("x = 1"), say("user")], TOOLS, None),
    "an empty result": ([*OPENING, *step("")], TOOLS, None),
    "a picture in a result": ([*OPENING, *step(PICTURE)], TOOLS, None),
    "a tool with only a name": (OPENING, [{"type": "function", "function": {"name": "now"}}], None),
    **{f"effort {effort}": (OPENING, TOOLS, effort) for effort in REASONING_EFFORTS},
}


def refused_chats(templates: ChatTemplates) -> list[str]:
    refused = []
    for name, (messages, tools, effort) in CHATS.items():
        try:
            templates.prompt(messages, tools, None, effort=effort)
        except SpecdecError as error:
            refused.append(f"{name} ({error})")
    return refused


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    rows, faults, read = [], [], 0
    for path in sorted(folder.glob("*.jinja")):
        templates = ChatTemplates({"default": read_text(path)}, {"bos_token": "<s>", "eos_token": "</s>"})
        try:
            template = templates.template("default")
            template.check_tools()
        except SpecdecError as error:
            rows.append([path.stem, f"refused: {str(error).partition('. ')[0][:70]}"])
            continue
        read += 1
        rows.append([path.stem, f"{type(template.calls).__name__} after {template.calls.opener!r}"])
        faults += [f"{path.stem} refuses {chat}" for chat in refused_chats(templates)]
    click.echo("\n".join([table(("template", "calls"), rows, labels=2), *faults]))
    click.echo(f"The calls of {read} of {len(rows)} templates are read.")
    raise SystemExit(bool(faults))


if __name__ == "__main__":
    main()
