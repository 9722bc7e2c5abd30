import importlib
import os
import signal
import subprocess
import sys

import click
import pytest

from specdec.cli.flags import Size
from specdec.cli.generate import generate
from specdec.cli.main import COMMANDS
from specdec.cli.terminal import inert
from specdec.options import RequestOptions
from specdec.settings import EngineOptions

posix = pytest.mark.skipif(os.name != "posix", reason="needs signals, pipes or terminals as POSIX has them")


@pytest.mark.parametrize("arguments", [[], ["generate"], ["chat"]])
def test_help_imports_nothing_heavy(arguments):
    script = (
        "import sys; from specdec.cli.main import main\n"
        f"main({[*arguments, '--help']}, standalone_mode=False)\n"
        "sys.exit(sorted({'numpy', 'onnxruntime', 'tokenizers', 'jinja2', 'tqdm'} & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Usage:" in done.stdout


@pytest.mark.parametrize("name", COMMANDS)
def test_every_listed_command_exists(cli, name):
    assert isinstance(getattr(importlib.import_module(f"specdec.cli.{name}"), name), click.Command)
    assert f"  {name} " in cli("--help").stdout
    assert f"specdec {name} [OPTIONS]" in cli(name, "--help").stdout


def test_every_option_of_the_library_has_a_flag():
    flags = {option.name for option in generate.params}
    assert set(EngineOptions.__annotations__) - flags == {"max_queue"}
    assert set(RequestOptions.__annotations__) - flags == {"anonymous", "choice", "group"}


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["nonsense"], 2, "No such command"),
        (["--nonsense"], 2, "--nonsense"),
        (["generate"], 2, "BUNDLE"),
        (["generate", "./absent", "hi"], 1, "absent"),
        (["generate", "./absent", ""], 1, "prompt is empty"),
        (["generate", "./absent", "hi", "--top-p", "7"], 1, "top_p"),
        (["generate", "./absent", "hi", "--temperature", "nan"], 1, "temperature"),
        (["generate", "./absent", "hi", "--threads", "0"], 1, "threads"),
        (["generate", "./absent", "hi", "--max-tokens", "many"], 2, "--max-tokens"),
        (["generate", "./absent", "hi", "--memory-limit", "lots"], 2, "4GB"),
        (["generate", "./absent", "hi", "--logit-bias", "7"], 2, "42=-5"),
        (["generate", "./absent", "hi", "--json-schema", "schema.json"], 2, "@FILE"),
        (["generate", "./absent", "hi", "--json-schema", "@absent.json"], 1, "absent.json"),
        (["generate", "./absent", "hi", "--tools", "{}"], 2, "array"),
        (["generate", "./absent", "hi", "--json", "--trace"], 2, "do not go together"),
        (["generate", "./absent", "hi", "--logprobs", "2"], 2, "--json"),
        (["generate", "./absent", "--input", "absent.jsonl"], 1, "absent.jsonl"),
        (["bench", "./absent"], 1, "absent"),
        (["bench", "./absent", "--task", "juggling"], 1, "edit-code"),
    ],
)
def test_an_error_is_short_and_names_its_cause(cli, arguments, code, cause):
    result = cli(*arguments, code=code)
    assert result.stdout == ""
    assert len(result.stderr.splitlines()) <= 2
    assert cause in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("text", "size"), [("123", 123), ("4GB", 4 * 10**9), ("512MiB", 512 << 20), ("1.5 g", 15 * 10**8)]
)
def test_sizes(text, size):
    assert Size().convert(text, None, None) == size


def test_control_characters_are_spelled_out():
    assert inert("a\x1b[2J\x9b\r\x07\u202e") == r"a\x1b[2J\x9b\r\x07\u202e"
    assert inert("é\t👩‍🔬\n") == "é\t👩‍🔬\n"


def escapes(bundle, library):
    """A command whose answer is three ESC characters."""
    (token,) = library.tokenizer.encode("\x1b")
    return "generate", bundle, "hi", "--max-tokens", 3, "--logit-bias", f"{token}=100"


def test_a_pipe_gets_the_text_unchanged(spawn, tiny_bundle, library):
    assert spawn(*escapes(tiny_bundle, library)).communicate()[0].rstrip(b"\r\n") == b"\x1b\x1b\x1b"


@posix
def test_a_terminal_gets_no_control_character(spawn, tiny_bundle, library):
    near, far = os.openpty()
    assert spawn(*escapes(tiny_bundle, library), stdout=far).wait() == 0
    assert os.read(near, 100).rstrip() == rb"\x1b\x1b\x1b"
    os.close(near)
    os.close(far)


def test_output_is_utf8_whatever_the_locale(spawn, tiny_bundle):
    pytest.importorskip("llguidance")
    process = spawn("generate", tiny_bundle, "hi", "--regex", "日本", env={"PYTHONIOENCODING": "cp1252"})
    assert process.communicate()[0].decode().strip() == "日本"


@posix
def test_a_closed_pipe_ends_quietly(spawn, tiny_bundle):
    process = spawn("--log-level", "error", "generate", tiny_bundle, "hi")
    process.stdout.close()
    assert (process.wait(), process.stderr.read()) == (141, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_one_line(spawn, tiny_bundle):
    with open("/dev/full", "w") as full:
        process = spawn("--log-level", "error", "generate", tiny_bundle, "hi", stdout=full)
    assert process.communicate()[1].splitlines() == [b"Error: [Errno 28] No space left on device"]
    assert process.returncode == 1


@posix
def test_ctrl_c_ends_quietly(spawn, tiny_bundle):
    process = spawn("--log-level", "error", "chat", tiny_bundle, "--max-tokens", 2, stdin=subprocess.PIPE)
    process.stdin.write(b"hello\n")
    process.stdin.flush()
    assert b"2 tokens" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    assert (process.wait(30), process.stderr.read()) == (130, b"")
