"""Real coding agents, unchanged, read and edit a file through the server: `pytest -m clients`.

They need `. .ci/agents.sh`. Each runs with a clean environment, in a network that has only the loopback,
and so does the server. This file is also the program that runs in there.
"""

import json
import logging
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tide_model
from server.support import ISOLATED, assert_isolated, can_isolate, in_a_thread
from specdec.server import ServerSettings, create_app

AGENTS = Path(os.environ.get("SPECDEC_TEST_AGENTS", ""))
pytestmark = [pytest.mark.clients, pytest.mark.skipif(not AGENTS.name, reason="needs `. .ci/agents.sh`")]

TASK, DONE = "Double the depth in tide.py.", "The depth is doubled."
CONTEXT = 100_000


def call(name, **arguments):
    return f"I will do that.\n<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def script(path, prompt):
    """The model takes the depth from the file's text, so only a result that has reached it leads on."""
    depth = re.search(r"DEPTH = (\d+)", prompt)
    old, new = (f"DEPTH = {int(depth[1]) * times}" if depth else "" for times in (1, 2))
    if "SEARCH/REPLACE" in prompt:  # aider has no tools, and adds a file that an answer names
        return (
            f"tide.py\n```\n<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE\n```\n{DONE}"
            if depth
            else "Add `tide.py`."
        )
    patch = f"*** Begin Patch\n*** Update File: tide.py\n@@\n-{old}\n+{new}\n*** End Patch\n"
    steps = {
        "apply_patch": [call("exec_command", cmd="cat tide.py"), call("apply_patch", input=patch)],
        "exec_command": [
            call("goals__get_goal"),
            call("exec_command", cmd="cat tide.py"),
            call("exec_command", cmd=f"sed -i 's/{old}/{new}/' tide.py"),
        ],
        "Read": [
            call("ToolSearch", query="select:WebFetch"),
            call("Read", file_path=str(path.with_name("chart.png"))),
            call("Read", file_path=str(path)),
            call("Edit", file_path=str(path), old_string=old, new_string=new),
        ],
        "read": [
            call("read", filePath=str(path)),
            call("edit", filePath=str(path), oldString=old, newString=new),
        ],
        "show_file": [call("show_file", path="tide.py"), call("save_file", path="tide.py", text=f"{new}\n")],
    }
    own = next((each for name, each in steps.items() if f'"name": "{name}"' in prompt), [])
    return [*own, DONE][min(prompt.count("<|im_start|>tool\n"), len(own))]


def command(agent, url, home):
    """As docs/agents.md has it."""
    variables = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "unused", "ANTHROPIC_API_KEY": "unused"}
    name, _, variant = agent.partition(" ")
    if name == "codex":
        provider = f'model_providers.specdec={{name="specdec",base_url="{url}/v1"}}'
        flags = ["--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox", "-c", provider]
        model = ["-m", "gpt-5.5", "-c", "model_verbosity=medium"] if variant else ["-m", "tide"]
        return ["codex", "exec", *flags, "-c", "model_provider=specdec", *model, TASK], {}
    if name == "claude":
        variables |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_MODEL": "tide"}
        return ["claude", "-p", TASK, "--permission-mode", "acceptEdits"], variables
    if name == "opencode":
        own = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{url}/v1"},
            "models": {"tide": {}},
        }
        (home / "work/opencode.json").write_text(json.dumps({"provider": {"specdec": own}}))
        return ["opencode", "run", "-m", "specdec/tide", TASK], {}
    if name == "aider":
        for git in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m Start"):
            subprocess.run(["git", *git.split()], cwd=home / "work", check=True, capture_output=True)
        flags = ["--edit-format=diff", "--yes-always", "--map-tokens=0", "--no-show-model-warnings"]
        return ["aider", "--model=openai/tide", *flags, "--message", "Double the depth."], variables
    (home / "node_modules").symlink_to(AGENTS / "node_modules")
    program = shutil.copy(Path(__file__).with_name("ai_sdk_agent.mjs"), home)
    return ["node", program, variant, TASK], variables | {"ANTHROPIC_BASE_URL": f"{url}/v1"}


def work(agent, home):
    file = home / "work/tide.py"
    file.parent.mkdir()
    file.write_text("DEPTH = 21\n")
    shutil.copy(Path(__file__).parents[2] / "docs/playground.png", file.with_name("chart.png"))
    logging.basicConfig(level=logging.INFO, filename=home / "server.log", format="%(message)s")
    engine = tide_model.engine(home, lambda prompt: script(file, prompt), context_length=CONTEXT)
    with engine, in_a_thread(create_app(engine, ServerSettings("tide", aliases=("gpt-5.5",)))) as url:
        words, variables = command(agent, url, home)
        path = [
            AGENTS / "node_modules/.bin",
            AGENTS / "bin",
            Path(shutil.which("node")).parent,
            "/usr/bin",
            "/bin",
        ]
        variables |= {"HOME": str(home), "LANG": "C.UTF-8", "PATH": os.pathsep.join(map(str, path))}
        return subprocess.run(words, cwd=file.parent, env=variables, stdin=subprocess.DEVNULL).returncode


@pytest.mark.parametrize(
    "agent",
    [
        "codex",
        "codex with apply_patch",
        "claude",
        "opencode",
        "aider",
        "ai responses",
        "ai chat",
        "ai anthropic",
    ],
)
def test_an_agent_reads_and_edits_a_file(agent, tmp_path):
    if not can_isolate():
        pytest.skip("needs unshare, ip and the right to make namespaces")
    clean = {
        "PATH": os.environ["PATH"],
        "SPECDEC_TEST_AGENTS": str(AGENTS),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    words = [*ISOLATED, sys.executable, __file__, agent, tmp_path]
    done = subprocess.run(
        words, env=clean | {"HOME": str(tmp_path)}, capture_output=True, text=True, timeout=300
    )
    log = (tmp_path / "server.log").read_text()
    told = f"{done.stdout[-2000:]}\n{done.stderr[-2000:]}\n{log}"
    assert done.returncode == 0 and DONE in done.stdout, told
    assert (tmp_path / "work/tide.py").read_text() == "DEPTH = 42\n", told
    posts = re.findall(
        r"method=POST \S+ status=(\d+).*?(?:prompt_tokens=(\d+) cached_tokens=(\d+).*)?$", log, re.M
    )
    assert len(posts) >= 2 and {status for status, *_ in posts} == {"200"}, told
    assert max(int(cached) / int(prompt) for _, prompt, cached in posts if prompt) > 0.6, told


if __name__ == "__main__":
    assert_isolated()
    sys.exit(work(sys.argv[1], Path(sys.argv[2])))
