"""Writes the keyword lists of `Engine.load` and `Engine.generate` from the declared options.

    python -m tools.keywords

Type checkers and editors read keywords only from a TypedDict in the source, and cannot derive one from a
dataclass. Run this after changing an option. tests/test_options.py fails while a list is out of date.
"""

import ast
from pathlib import Path
from typing import NamedTuple

import click

PACKAGE = Path(__file__).parents[1] / "runtime" / "specdec"


class KeywordList(NamedTuple):
    path: Path
    declaration: str
    """The dataclass that declares the options."""
    typed_dict: str
    """The class in the same file whose fields are written."""
    none_is_default: bool
    """Whether every keyword also takes None, to ask for its default."""


KEYWORD_LISTS = (
    KeywordList(PACKAGE / "options.py", "Options", "RequestOptions", none_is_default=True),
    KeywordList(PACKAGE / "settings.py", "EngineSettings", "EngineOptions", none_is_default=False),
)


def updated_source(keywords: KeywordList) -> str:
    """The text of the file, with the fields of its TypedDict written anew."""
    source = keywords.path.read_text(encoding="utf-8")
    fields = {
        node.name: [statement for statement in node.body if isinstance(statement, ast.AnnAssign)]
        for node in ast.parse(source).body
        if isinstance(node, ast.ClassDef)
    }
    written = []
    for field in fields[keywords.declaration]:
        if not (isinstance(field.value, ast.Call) and ast.unparse(field.value.func) == "option"):
            continue
        annotation = ast.unparse(field.annotation)
        if keywords.none_is_default and not annotation.endswith(" | None"):
            annotation += " | None"
        written.append(f"    {ast.unparse(field.target)}: {annotation}\n")
    old = fields[keywords.typed_dict]
    lines = source.splitlines(keepends=True)
    lines[old[0].lineno - 1 : old[-1].end_lineno] = written
    return "".join(lines)


@click.command(help=__doc__)
def main() -> None:
    for keywords in KEYWORD_LISTS:
        keywords.path.write_text(updated_source(keywords), encoding="utf-8")


if __name__ == "__main__":
    main()
