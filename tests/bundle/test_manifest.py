"""A bundle is untrusted input: it opens and is sound, or a BundleError names the fault."""

import copy
import dataclasses
import json
import os
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bundles
from specdec.bundle import FORMAT, MANIFEST, MAX_MANIFEST_BYTES, Bundle, parse_manifest
from specdec.errors import BundleError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=400)
paths = st.lists(st.sampled_from(["..", ".", "", "target", "tokenizer", "C:", "a\\b", "\0", "\ud800"])).map(
    "/".join
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | paths,
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3) | paths, inner, max_size=2)
    ),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = bundles.write(tmp_path_factory.mktemp("sound"))
    return folder, json.loads((folder / MANIFEST).read_text())


@pytest.fixture
def folder(tmp_path):
    return bundles.write(tmp_path / "bundle")


def places(tree):
    """Every (container, key) in a JSON tree."""
    for key in tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(tree[key])


def edit(folder, change):
    tree = json.loads((folder / MANIFEST).read_text())
    change(tree)
    (folder / MANIFEST).write_text(json.dumps(tree))


@seeded
@given(st.data())
def test_a_changed_manifest_is_refused_or_sound(sound, data):
    folder, tree = sound[0], copy.deepcopy(sound[1])
    spots = list(places(tree))
    container, key = spots[data.draw(st.integers(0, len(spots) - 1))]
    change = data.draw(st.sampled_from(["replace", "delete", "rename"]))
    if change == "replace":
        container[key] = data.draw(values)
    elif (value := container.pop(key)) and change == "rename" and isinstance(container, dict):
        container[data.draw(paths)] = value
    (folder / MANIFEST).write_text(json.dumps(tree))
    try:
        manifest = Bundle.open(folder).manifest
    except BundleError as error:
        assert str(error).isprintable()
        return
    for model in manifest.models:
        names = [*manifest.files, model.tokenizer, *(variant.graph for variant in model.variants)]
        assert all((folder / name).resolve(strict=True).is_relative_to(folder.resolve()) for name in names)
        assert model.vocab_size > 0 and model.variants[0].cache.bytes_per_token > 0
    assert all(type(token) is int and token >= 0 for token in manifest.end_tokens)
    again = parse_manifest(json.dumps(dataclasses.asdict(manifest), allow_nan=False).encode())
    assert again == manifest


@seeded
@given(st.data())
def test_a_manifest_cut_anywhere_is_refused(sound, data):
    text = json.dumps(sound[1]).encode()
    with pytest.raises(BundleError, match="damaged"):
        parse_manifest(text[: data.draw(st.integers(0, len(text) - 1))])


@pytest.mark.parametrize(
    "data", [b"[" * 100_000, b"9" * 5000, b"\xff", b" " * (MAX_MANIFEST_BYTES + 1)], ids=len
)
def test_hard_json_is_refused(data):
    with pytest.raises(BundleError, match="damaged"):
        parse_manifest(data)


@pytest.mark.parametrize(
    "change",
    [
        {"end_tokens": [-1]},
        {"end_tokens": [2**64]},
        {"sampling": {"top_p": float("nan")}},
        {"sampling": {"top_p": 10**400}},
        {"sampling": {"suppress_tokens": [-1]}},
        {"sampling": {"bad_words_ids": [[]]}},
        {"sampling": {"sequence_bias": [[[1], 1e39]]}},
        {"format": True},
    ],
    ids=lambda change: str(change)[:40],
)
def test_numbers_that_no_export_writes_are_refused(folder, change):
    edit(folder, lambda tree: tree.update(change))
    with pytest.raises(BundleError, match="damaged"):
        Bundle.open(folder)


def test_a_wrong_value_is_named_by_its_place(folder):
    edit(folder, lambda tree: tree["target"]["variants"][0]["cache"].update(heads="two"))
    with pytest.raises(BundleError, match=r"target\.variants\[0\]\.cache\.heads.*export the bundle again"):
        Bundle.open(folder)


def test_a_later_format_asks_for_an_upgrade_and_unknown_fields_are_passed_over(folder):
    edit(folder, lambda tree: tree.update(novelty=1))
    assert Bundle.open(folder).manifest.end_tokens == (2,)
    edit(folder, lambda tree: tree.update(format=FORMAT + 1))
    with pytest.raises(BundleError, match="Upgrade"):
        Bundle.open(folder)


@pytest.mark.parametrize(
    "name", ["../outside", "{outside}", "target/../../outside", "..\\outside", "C:outside", ""]
)
def test_no_path_leaves_the_folder(folder, name):
    outside = folder.parent / "outside"
    outside.write_text("weights")
    edit(
        folder,
        lambda tree: tree["files"].update({name.format(outside=outside): tree["files"][bundles.GRAPH]}),
    )
    with pytest.raises(BundleError, match="not a plain path"):
        Bundle.open(folder)


@pytest.mark.parametrize("name", [bundles.GRAPH, "target", "tokenizer", "tokenizer/chat_template.jinja"])
def test_no_link_leaves_the_folder_listed_or_not(folder, name):
    if not (folder / name).exists():
        (folder / name).write_text("private")
    (folder / name).symlink_to(shutil.move(folder / name, folder.parent / "outside"))
    with pytest.raises(BundleError, match="leads out of the bundle"):
        Bundle.open(folder)


def test_a_link_to_the_whole_bundle_is_fine(folder):
    (folder.parent / "current").symlink_to(folder)
    assert Bundle.open(folder.parent / "current").altered_files() == []


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: None,
        lambda path: path.write_text("weigh"),
        lambda path: path.write_text("weights and more"),
        lambda path: path.mkdir(),
        lambda path: path.symlink_to(path),
        lambda path: os.mkfifo(path) if hasattr(os, "mkfifo") else None,
    ],
    ids=["missing", "cut", "grown", "folder", "loop", "pipe"],
)
def test_a_damaged_file_is_named_at_load(folder, damage):
    (folder / bundles.GRAPH).unlink()
    damage(folder / bundles.GRAPH)
    with pytest.raises(BundleError, match=r"model\.onnx"):
        Bundle.open(folder)


def test_an_altered_file_of_the_same_size_is_found_by_its_hash(folder):
    (folder / bundles.GRAPH).write_text("Weights")
    assert Bundle.open(folder).altered_files() == [bundles.GRAPH]
