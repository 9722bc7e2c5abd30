"""A bundle goes to a stand-in hub and comes back.

Each command is a process of its own, because huggingface_hub reads HF_ENDPOINT when it is imported.
"""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

import bundles
import stand_in_hub
from specdec.bundle import MANIFEST, Bundle, parse_manifest, write_manifest
from stand_in_hub import READ_TOKEN, WRITE_TOKEN, Repository

NAME = "acme/smollm2-specdec"
MANUAL = Path(__file__).parents[2] / "docs" / "hub.md"


@pytest.fixture
def hub():
    with stand_in_hub.running() as hub:
        yield hub


@pytest.fixture
def run(hub, tmp_path):
    """Run an installed program in `tmp_path`, as a user who knows no hub but the stand-in."""

    def run(program, *arguments, token=WRITE_TOKEN, code=0, **variables):
        if program != "python":
            script = entry_points(group="console_scripts")[program]
            arguments = "-c", f"import {script.module} as m; m.{script.attr}()", *arguments
        env = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
        env |= {"HF_HOME": str(tmp_path / "home"), "SPECDEC_CACHE_DIR": str(tmp_path / "cache")}
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=tmp_path,
            env=env | hub.variables(token) | variables,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        assert done.returncode == code, done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run


@pytest.fixture
def bundle(tmp_path):
    """It has no `licenses/`, like the bundles of earlier releases."""
    return bundles.write(tmp_path / "bundle")


def contents(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def blocks(language, markdown):
    return re.findall(rf"^```{language}\n(.*?)^```", markdown, re.MULTILINE | re.DOTALL)


def commands(markdown):
    return [
        shlex.split(line, comments=True) for block in blocks("sh", markdown) for line in block.splitlines()
    ]


@pytest.mark.long
def test_the_round_trip_of_the_manual(hub, run, tiny_bundle, tmp_path):
    terms = {"README.md": b"---\nlicense: mit\n---\n", "LICENSE": b"Terms.", "NOTICE.txt": b"By Maker."}
    source = hub.repositories["maker/tiny"] = Repository(contents(tiny_bundle.parent / "target") | terms)
    draft = shutil.copytree(tiny_bundle.parent / "draft", tmp_path / "my-draft")
    (draft / "README.md").write_text(f"---\nlicense: mit\nbase_model: {draft}\nlicense_link: {draft}\n---\n")
    run("specdec-export", "maker/tiny", "--draft", draft, "--provider=cpu", "-o", "models/smollm2")
    exported = contents(tmp_path / "models/smollm2")
    (tmp_path / "models/smollm2/notes.txt").write_text("not for the public")

    visibility, printed = [], {}
    for words in commands(MANUAL.read_text(encoding="utf-8")):
        printed[words[1]] = run(*words).stdout
        visibility.append(hub.repositories[NAME].private)
    assert visibility[:3] == [True, True, False]
    local = run("specdec", "generate", "models/smollm2", "Why is the sky blue?", "--max-tokens=16")
    assert printed["generate"] == local.stdout != "\n"
    assert exported.items() <= contents(tmp_path / "models/downloaded").items()

    published = hub.repositories[NAME].files
    assert published.keys() == exported.keys() | {"README.md", ".gitattributes"}
    assert published["target/reference.npz"] in hub.large_files.values()
    assert published["licenses/target/LICENSE"] == b"Terms."
    assert published["licenses/target/NOTICE.txt"] == b"By Maker."
    assert [name for name, data in published.items() if bytes(tmp_path) in data] == []

    card = ModelCard(published["README.md"].decode())
    assert card.content.split() == printed["push"].split()  # the last push of the manual is a dry run
    assert (card.data.license, card.data.base_model, card.data.library_name) == (
        "mit",
        "maker/tiny",
        "specdec",
    )
    assert source.commit in card.text
    assert f"| {json.loads(published[MANIFEST])['target']['variants'][0]['check']['kl']:.2g} |" in card.text
    # The card's own examples work for a stranger, who has no token.
    stranger = {"token": "", "SPECDEC_CACHE_DIR": str(tmp_path / "stranger")}
    assert run(*commands(card.text)[0], **stranger).stdout.strip()
    assert run("python", "-c", *blocks("python", card.text), **stranger).stdout.strip()


def test_a_replaced_bundle_leaves_no_stale_file_on_either_side(hub, run, bundle, tmp_path):
    template = bundle / "tokenizer/chat_template.jinja"
    template.write_text("the old template")
    write_manifest(bundle, Bundle.open(bundle).manifest)
    program = f"from specdec.bundle.hub.download import *; download({NAME!r}, Path('cache'))"
    cached = tmp_path / "cache/bundles" / NAME

    assert "as unknown" in run("specdec", "push", bundle, NAME).stderr
    assert (
        "HF_TOKEN"
        in run("python", "-c", f"import sys; sys.tracebacklimit = 0; {program}", token="", code=1).stderr
    )
    run("python", "-c", program, token=READ_TOKEN)
    assert (cached / "tokenizer/chat_template.jinja").is_file()

    template.unlink()
    bundles.write(bundle, "WEIGHTS")
    assert "--force" in run("specdec", "push", bundle, NAME, code=1).stderr
    run("specdec", "push", bundle, NAME, "--force")
    assert hub.repositories[NAME].files.keys() == contents(bundle).keys() | {"README.md", ".gitattributes"}
    run("python", "-c", program)
    run("python", "-c", program, HF_HUB_OFFLINE="1")
    assert contents(cached) == contents(bundle)


def test_a_failed_update_leaves_the_cached_copy_whole(hub, run, bundle, tmp_path):
    def load(**settings):
        program = f"from specdec.bundle.hub.download import *; download({NAME!r}, Path('cache'))"
        return run("python", "-c", f"import sys; sys.tracebacklimit = 0; {program}", **settings).stderr

    cached, first = tmp_path / "cache/bundles" / NAME, contents(bundle)
    repository = hub.repositories[NAME] = Repository(first)
    load()
    (bundle / bundles.GRAPH).write_text("other weights")
    template = "tokenizer/chat_template.jinja"
    (bundle / template).write_text("new")
    write_manifest(bundle, parse_manifest(first[MANIFEST]))
    second = contents(bundle)
    later_format = second | {MANIFEST: second[MANIFEST].replace(b'"format": 1', b'"format": 99')}
    for files, broken, cause in [
        (later_format, {}, "Upgrade specdec"),
        (second, {template: None}, "HF_HUB_OFFLINE=1"),
        (second, {template: b"NEW"}, "differs from its hash"),
    ]:
        repository.files, hub.broken = files, broken
        assert cause in load(code=1)
        assert contents(cached) == first
    load(HF_HUB_OFFLINE="1")

    hub.broken = {}
    (cached / "notes.txt").write_text("mine")
    load()
    assert contents(cached) == second | {"notes.txt": b"mine"}
    assert hub.downloads.count("tokenizer/tokenizer.json") == 1  # it never changed
    (cached / MANIFEST).write_text("damaged")
    load()
    assert contents(cached) == second | {"notes.txt": b"mine"}


@pytest.mark.parametrize(
    ("private_part", "named"),
    [
        ({"earlier": {"0" * 40: {"train.jsonl": b"private"}}}, "'train.jsonl' as it was in commit 00000000"),
        ({"earlier": {"0" * 40: {bundles.GRAPH: b"WEIGHTS"}}}, bundles.GRAPH),
        ({"tags": ["client-a"]}, "client-a"),
        ({"discussions": ["Which data?"]}, "#1"),
    ],
)
def test_a_private_history_is_not_made_public(hub, run, bundle, private_part, named):
    hub.repositories[NAME] = Repository(contents(bundle), private=True, **private_part)
    assert named in run("specdec", "push", bundle, NAME, "--force", "--public", code=1).stderr
    assert hub.repositories[NAME] == Repository(contents(bundle), private=True, **private_part)


def test_a_push_replaces_only_what_an_earlier_push_wrote(hub, run, bundle):
    own = {"results.json": b"mine", "tokenizer/chat_template.jinja": b"mine too"}
    repository = hub.repositories[NAME] = Repository(contents(bundle) | own)
    bundles.write(bundle, "WEIGHTS")
    run("specdec", "push", bundle, NAME, "--force")
    assert (contents(bundle) | own).items() <= repository.files.items()
    (bundle / "tokenizer/chat_template.jinja").write_text("the bundle's")
    bundles.write(bundle)
    assert "needs its name" in run("specdec", "push", bundle, NAME, "--force", code=1).stderr
    assert own.items() <= repository.files.items()


def test_visibility_changes_only_when_asked(hub, run, bundle, tmp_path):
    repository = hub.repositories[NAME] = Repository(private=False)
    done = run("specdec", "push", bundle, NAME, "--license=mit")
    assert (repository.private, done.stdout) == (False, f"{hub.url}/{NAME}\n")
    assert "is public" in done.stderr and "Warning" not in done.stderr
    assert ModelCard(repository.files["README.md"].decode()).data.license == "mit"

    seen = []
    hub.before_commit = lambda: seen.append(repository.private)
    (tmp_path / "card.md").write_text("Built with care, in Zürich.", encoding="utf-8")
    run("specdec", "push", bundle, NAME, "--force", "--private", "--card=card.md")
    assert seen == [True]
    assert repository.files["README.md"].decode() == "Built with care, in Zürich."


def test_a_push_does_not_overwrite_one_that_overtook_it(hub, run, bundle):
    repository = hub.repositories[NAME] = Repository(private=True)
    hub.before_commit = lambda: repository.files.update({"theirs": b""})
    assert "someone else" in run("specdec", "push", bundle, NAME, "--public", code=1).stderr
    assert (MANIFEST in repository.files, repository.private) == (False, True)


@pytest.mark.parametrize(
    ("arguments", "settings", "cause"),
    [
        ([NAME], {"token": ""}, "needs a token"),
        ([NAME], {"token": "expired"}, "does not accept the token"),
        ([NAME], {"token": READ_TOKEN}, "a token that may write"),
        ([NAME], {"HF_HUB_OFFLINE": "1"}, "Check the network"),
        (["acme/checkpoint", "--force"], {}, "left alone"),
        (["acme/empty", "--license=home-made"], {}, "refuses the model card"),
        (["nameless"], {"code": 2}, "not a repository's name"),
        ([NAME, "--license=Apache 2"], {"code": 2}, "apache-2.0"),
        ([NAME, "--card=absent.md"], {"code": 2}, "absent.md"),
    ],
)
def test_a_refused_push_names_its_cause_and_changes_nothing(hub, run, bundle, arguments, settings, cause):
    def repositories():
        return {"acme/checkpoint": Repository({"model.safetensors": b"precious"}), "acme/empty": Repository()}

    hub.repositories = repositories()
    done = run("specdec", "push", bundle, *arguments, **{"code": 1} | settings)
    assert cause in done.stderr.splitlines()[-1]
    assert hub.repositories == repositories()


def test_an_altered_file_stops_the_push_before_anything_is_made(hub, run, bundle):
    (bundle / bundles.GRAPH).write_text("WEIGHTS")  # of the same size
    assert f"{bundles.GRAPH!r} differs from its hash" in run("specdec", "push", bundle, NAME, code=1).stderr
    assert hub.repositories == {}


def test_a_hub_out_of_reach_is_told_briefly(run, bundle):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        error = run("specdec", "push", bundle, NAME, code=1, HF_ENDPOINT=address).stderr.splitlines()[-1]
    assert "refused" in error and len(error) < 200
