"""A bundle takes only licence texts from its sources, and a push sends no key, no data and no local path."""

import dataclasses
import json
import shutil

import onnx
import pytest

import bundles
from specdec import Engine
from specdec.bundle import MANIFEST, Bundle, Check, SamplingDefaults, write_manifest
from specdec.bundle.hub.card import model_card
from specdec.bundle.hub.publication import publication_of
from specdec.bundle.licenses import Credit, carry_license

TERMS = "Copyright Müller. Permission is granted, see commit 0123456789abcdef0123456789abcdef01234567.\n"
LICENSE_TEXTS = {
    "LICENSE": b"MIT, see https://example.org/0123456789abcdef0123456789abcdef",
    "LICENSE-APACHE-2.0": b"Apache.",
    "COPYING.LESSER": TERMS.encode("latin-1"),
    "Maker Community LICENSE AGREEMENT.txt": TERMS.encode("utf-16"),
    "THIRD_PARTY_NOTICES.md": TERMS.encode("utf-8-sig"),
    "Maker_NOTICE.txt": b"Tide is provided under and subject to the Tide Terms of Use at tide.dev/a1b2c3d4",
    "BASE_NOTICE": b"Tide 3.1 is licensed under the Tide 3.1\nCommunity License, Copyright Maker.",
    "NOTICE.md": b"Copyright 1999-2001-2003 Lab, LLNL-CODE-123456, contract DE-AC52-07NA27344. CC-BY-SA-4.0\n"
    b"From Tide-3-8B-Instruct-2507, md5: 9e107d9d372bb6826bd81d3542a419d6. The key is to credit us.",
}
PRIVATE = {
    "license.key": TERMS.encode(),
    "LICENSE_KEY": b"private",
    "LICENSE_KEY.txt": TERMS.encode(),
    "license.txt": b"7Q2X-99AB-K3LM-PPD4",
    "Licence": b"c2VjcmV0IGxpY2VuY2Uga2V5IDEyMzQ1\n",
    "license.md": TERMS.encode() + b"License key: abc",
    "NOTICE.txt": TERMS.encode() + b"-----BEGIN SIGNED LICENSE-----",
    "NOTICE": b'{"text": "terms of my contract"}',
    "NOTICES_train.jsonl": TERMS.encode(),
    "NOTICES_train.txt": b"Dear tenant",
    "DRIVER_LICENSES.csv": b"name,number",
    "DRIVER_LICENSE": b"Jane Doe",
    "COPYING": TERMS.encode() * 20_000,
    "LICENSE.lic": TERMS.encode(),
    "LICENSE-1.txt": TERMS.encode() + b"Serial number: 20261234",
    "LICENSE-2.txt": TERMS.encode() + b"Your license key is 0123456789abcdef0123456789abcdef01234567",
    "LICENSE-3.txt": TERMS.encode() + b"7Q2X-99AB-K3LM-PPD4",
    "LICENSE-4.txt": TERMS.encode() + b"Use c2VjcmV0IGxpY2VuY2Uga2V5IDEyMzQ1.",
    "LICENSE-5.txt": TERMS.encode() + b"550e8400-e29b-41d4-a716-446655440000",
    "LICENSE-6.txt": TERMS.encode() + b"Renew at https://example.org/renew?token=a81b22c9",
    "LICENSE-7.txt": TERMS.encode() + b"Password: opensesame",
    "customer_notices.txt": b"Dear Ann, under the terms of your loan you owe 4,000. Copyright Acme.",
}


def fill(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


def published(folder):
    contents = publication_of(Bundle.open(folder)).contents
    return {name: data if isinstance(data, bytes) else data.read_bytes() for name, data in contents.items()}


def test_only_licence_texts_go_into_a_bundle(tmp_path, caplog):
    source = fill(tmp_path / "source", LICENSE_TEXTS | PRIVATE)
    carry_license(source, tmp_path / "bundle", Credit("target", "source", None))
    carried = {path.name for path in (tmp_path / "bundle/licenses/target").iterdir()}
    assert carried == {*LICENSE_TEXTS, "source.json"}
    assert all(repr(name) in caplog.text for name in PRIVATE)


def test_keys_and_data_that_an_older_manifest_lists_are_not_published(tmp_path):
    fill(tmp_path / "licenses/target", LICENSE_TEXTS | PRIVATE)
    files = published(bundles.write(tmp_path))
    assert {name.rpartition("/")[2] for name in files if name.startswith("licenses/")} == set(LICENSE_TEXTS)
    assert json.loads(files[MANIFEST])["files"].keys() == files.keys() - {MANIFEST}
    assert "DRIVER" not in model_card(publication_of(Bundle.open(tmp_path)).bundle, "acme/model")
    assert (tmp_path / "licenses/target/license.key").exists()


def test_a_clean_bundle_is_published_byte_for_byte(tiny_bundle):
    assert all(data == (tiny_bundle / name).read_bytes() for name, data in published(tiny_bundle).items())


@pytest.mark.parametrize("home", ["/home/jane doe/secret", "C:\\Users\\jane\\secret"])
def test_no_local_path_is_published_and_the_text_stays(tiny_bundle, tmp_path, home):
    folder = shutil.copytree(tiny_bundle, tmp_path / "bundle")
    manifest = Bundle.open(folder).manifest
    config_file = folder / "tokenizer/tokenizer_config.json"
    template = "{{ '/usr/bin/ ' + messages[0].content }}"
    paths = {"name_or_path": "runs/secret/7", "tokenizer_file": f"{home}/t.json", "origin": [f"{home}/x"]}
    config_file.write_text(
        json.dumps(json.loads(config_file.read_text()) | paths | {"chat_template": template})
    )
    (folder / "licenses/target/source.json").write_text(json.dumps({"name": f"{home}/tuned"}))
    (variant,) = manifest.target.variants
    model = onnx.load(folder / variant.graph, load_external_data=False)
    for part in (model, model.graph, model.graph.node[0], model.graph.input[0], model.functions[0].node[0]):
        part.doc_string = f"{home}/model.py(12): forward"
        part.metadata_props.add(key="stack_trace", value=f'File "{home}/model.py", line 12')
    model.metadata_props.add(key="author", value="Maker, https://example.org/about/us")
    (folder / variant.graph).write_bytes(model.SerializeToString())
    variant = dataclasses.replace(variant, check=Check("not run", note=f"cannot read '{home}/a.bin'"))
    target = dataclasses.replace(manifest.target, source=f"{home}/tuned", variants=(variant,))
    write_manifest(folder, dataclasses.replace(manifest, target=target))

    files = published(folder)
    assert [name for name, data in files.items() if b"secret" in data and "tokenizer.json" not in name] == []
    assert "secret" not in model_card(publication_of(Bundle.open(folder)).bundle, "acme/model")
    assert b"https://example.org/about/us" in files[variant.graph]
    assert json.loads(files["tokenizer/tokenizer_config.json"])["chat_template"] == template
    for name, data in files.items():
        fill((tmp_path / "copy" / name).parent, {name.rpartition("/")[2]: data})
    texts = []
    for bundle in (folder, tmp_path / "copy"):
        with Engine.load(bundle, threads=1) as engine:
            texts.append(engine.generate("The sea", max_tokens=8, temperature=0).text)
    assert texts[0] == texts[1]


def test_stop_strings_that_look_like_paths_are_published_as_they_are(tmp_path):
    sampling = SamplingDefaults(stop_strings=("</answer></s>", "Q:\\n", "/usr/bin/env"))
    manifest = Bundle.open(bundles.write(tmp_path)).manifest
    write_manifest(tmp_path, dataclasses.replace(manifest, sampling=sampling))
    assert publication_of(Bundle.open(tmp_path)).bundle.manifest.sampling == sampling


@pytest.mark.parametrize("name", ["tokenizer_config.json", "special_tokens_map.json", "chat_template.json"])
def test_no_credential_in_a_tokenizers_settings_is_published(tmp_path, name):
    public = {
        "eos_token": {"content": "</s>"},
        "extra_special_tokens": {"image_token": "<image>"},
        "add_bos_token": True,
        "tokenizer_class": "LlamaTokenizer",
    }
    private = dict.fromkeys(("token", "use_auth_token", "wandb_token", "api_key"), "made-up")
    private["proxies"] = {"https": "http://jane:made-up@proxy"}
    fill(tmp_path / "tokenizer", {name: json.dumps(public | private).encode()})
    assert json.loads(published(bundles.write(tmp_path))[f"tokenizer/{name}"]) == public
