"""The examples of README.md and docs/, run on the tiny bundle, which stands for models/smollm2.

Python blocks run in order, a page in one namespace. In shell blocks, `specdec` commands run. Those of
`specdec serve` and `specdec-export` would not end, or would download, so only their flags are checked.
A block that follows `<!-- not run: reason -->` is checked in that way too.
"""

import re
import shlex
import shutil
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from specdec.bench import turns
from specdec.cli.main import main
from specdec_export.cli import main as export_main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run: .+? -->\n+)?```(\w*)\n((?s:.*?))^```", re.MULTILINE)
HERE_DOCUMENT = re.compile(r"^cat > (\S+) <<'EOF'\n(.*?)^EOF\n", re.MULTILINE | re.DOTALL)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def commands(block):
    """The words of each command of ours. Other programs' lines are passed over."""
    for line in block.replace("\\\n", " ").splitlines():
        for part in line.split("&&"):
            if match := re.match(r"\s*(?:\w+=\S+ +)*(?:\S*/)?(specdec(?:-export)? .*)", part):
                yield shlex.split(match[1], comments=True)


def check_flags(words):
    command = export_main if words[0] == "specdec-export" else main.get_command(click.Context(main), words[1])
    command = command or main
    known = {
        flag
        for option in command.get_params(click.Context(command))
        for flag in option.opts + option.secondary_opts
    }
    assert {word.split("=")[0] for word in words if re.match(r"--?[a-z]", word)} <= known, words


@each_page
def test_examples_run(page, tiny_bundle, tmp_path, monkeypatch):
    shutil.copytree(tiny_bundle, tmp_path / "models" / "smollm2")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(turns, "SETTLE_SECONDS", 0)
    namespace = {"__name__": "__main__"}
    for not_run, language, block in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            code = compile(block, page.name, "exec")
            if not not_run:
                exec(code, namespace)
        elif language == "sh":
            for name, text in HERE_DOCUMENT.findall(block):
                (tmp_path / Path(name).name).write_text(text, encoding="utf-8")
            for words in commands(block):
                check_flags(words)
                if not (not_run or words[0] == "specdec-export" or words[1] == "serve"):
                    result = CliRunner().invoke(main, words[1:], input="Hello\n", catch_exceptions=False)
                    assert result.exit_code == 0, (words, result.output)


@each_page
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", page.read_text(encoding="utf-8")))
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_examples_are_found():
    block = "A=1 .venv/bin/specdec-export x \\\n -o y && specdec generate y 'a b'  # c\npip install specdec\n"
    assert list(commands(block)) == [["specdec-export", "x", "-o", "y"], ["specdec", "generate", "y", "a b"]]
    blocks = BLOCK.findall((ROOT / "README.md").read_text(encoding="utf-8"))
    assert "generate" in [
        words[1] for not_run, _, block in blocks if not not_run for words in commands(block)
    ]


def test_the_cli_page_has_every_flag():
    page = (ROOT / "docs" / "cli.md").read_text(encoding="utf-8")
    for name in ("generate", "chat", "bench"):
        for option in main.get_command(click.Context(main), name).params:
            if isinstance(option, click.Option):
                assert any(re.search(f"`{flag}[ `]", page) for flag in option.opts + option.secondary_opts), (
                    option
                )
