"""The examples of README.md and docs/, run on copies of the tiny bundle.

A copy stands for each bundle that a page names, such as models/smollm2. Its chat template can do what the
real model's can, and no more.

Python blocks run in order, a page in one namespace. In shell blocks, `specdec` commands run. Those of
`specdec serve` and `specdec-export` would not end, or would download, so only their flags are checked.
A block that follows `<!-- not run: reason -->` is checked in that way too.
"""

import hashlib
import json
import re
import shlex
import shutil
from pathlib import Path

import click
import pytest
from click.testing import CliRunner
from huggingface_hub import snapshot_download

import tiny
from specdec import InvalidRequest
from specdec.bench import turns
from specdec.bundle.manifest import MANIFEST
from specdec.cli.main import main
from specdec.tokenizer import Tokenizer
from specdec_export.cli import main as export_main
from specdec_export.train.cli import COMMANDS as TRAINING_COMMANDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run: .+? -->\n+)?```(\w*)\n((?s:.*?))^```", re.MULTILINE)
HERE_DOCUMENT = re.compile(r"^cat > (\S+) <<'EOF'\n(.*?)^EOF\n", re.MULTILINE | re.DOTALL)

WITHOUT_TOOLS = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
REASONING = "{% if enable_thinking is false %}<think></think>{% endif %}"
FAMILIES = {
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", WITHOUT_TOOLS),
    "smollm3": ("HuggingFaceTB/SmolLM3-3B", tiny.CHAT_TEMPLATE + REASONING),
    "granite": ("ibm-granite/granite-3.1-1b-a400m-instruct", tiny.CHAT_TEMPLATE),
}
"""By the start of a bundle's name: a model of that family, and the template that stands for its own."""

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def commands(block):
    """The words of each command of ours. Other programs' lines are passed over."""
    for line in block.replace("\\\n", " ").splitlines():
        for part in line.split("&&"):
            if match := re.match(r"\s*(?:\w+=\S+ +)*(?:\S*/)?(specdec(?:-export)? .*)", part):
                yield shlex.split(match[1], comments=True)


def check_flags(words):
    command = export_main if words[0] == "specdec-export" else main.get_command(click.Context(main), words[1])
    command = TRAINING_COMMANDS.get(words[1]) or command or main
    known = {
        flag
        for option in command.get_params(click.Context(command))
        for flag in option.opts + option.secondary_opts
    }
    assert {word.split("=")[0] for word in words if re.match(r"--?[a-z]", word)} <= known, words


def copy_bundle(source, folder, template):
    shutil.copytree(source, folder)
    name, data = "tokenizer/chat_template.jinja", template.encode()
    (folder / name).write_bytes(data)
    manifest = json.loads((folder / MANIFEST).read_bytes())
    manifest["files"][name] = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    (folder / MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")


@pytest.fixture
def run_examples(tiny_bundle, tmp_path, monkeypatch):
    def run(text, page_name):
        for name, family in set(re.findall(rf"models/(({'|'.join(FAMILIES)})(?:[\w.-]*\w)?)", text)):
            copy_bundle(tiny_bundle, tmp_path / "models" / name, FAMILIES[family][1])
        run_blocks(text, page_name)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(turns, "SETTLE_SECONDS", 0)
    return run


def run_blocks(page, page_name):
    namespace = {"__name__": "__main__"}
    for not_run, language, block in BLOCK.findall(page):
        if language == "python":
            code = compile(block, page_name, "exec")
            if not not_run:
                exec(code, namespace)
        elif language == "sh":
            for name, text in HERE_DOCUMENT.findall(block):
                Path(Path(name).name).write_text(text, encoding="utf-8")
            for words in commands(block):
                check_flags(words)
                if not (not_run or words[0] == "specdec-export" or words[1] == "serve"):
                    result = CliRunner().invoke(main, words[1:], input="Hello\n", catch_exceptions=False)
                    assert result.exit_code == 0, (words, result.output)


@each_page
def test_examples_run(page, run_examples):
    run_examples(page.read_text(encoding="utf-8"), page.name)


def test_an_example_fails_if_its_bundle_cannot_do_it(run_examples):
    example = """```python
from specdec import Engine
with Engine.load("models/NAME") as engine:
    engine.generate([{"role": "user", "content": "Hi"}], tools=[{"name": "tide"}], max_tokens=1)
```"""
    run_examples(example.replace("NAME", "granite-3.1"), "example")
    with pytest.raises(InvalidRequest, match="takes no tools"):
        run_examples(example.replace("NAME", "smollm2"), "example")


@pytest.mark.hub
@pytest.mark.parametrize("family", FAMILIES)
def test_a_stand_in_can_do_what_the_real_template_can(family, tiny_bundle, tmp_path):
    model, source = FAMILIES[family]
    (tmp_path / "chat.jinja").write_text(source, encoding="utf-8")
    real, stand_in = (
        tokenizer.chat_prompt([{"role": "user", "content": "Hi"}]).template
        for tokenizer in (
            Tokenizer.load(snapshot_download(model, allow_patterns=["tokenizer*.json", "chat_template.*"])),
            Tokenizer.load(tiny_bundle / "tokenizer", tmp_path / "chat.jinja"),
        )
    )
    assert stand_in.variables <= real.variables
    assert ("tools" in stand_in.variables) == ("tools" in real.variables)
    assert (stand_in.expects_reasoning, type(stand_in.calls)) == (real.expects_reasoning, type(real.calls))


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
