"""What a source says of its licence reaches the model card, and other people's text stays text."""

import dataclasses
import json

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import bundles
import stock_models
import tiny
from specdec.bundle import Bundle, Check, write_manifest
from specdec.bundle.hub.card import model_card
from specdec.bundle.licenses import Credit, carry_license
from specdec.bundle.pack import pack


def card_of(folder):
    return ModelCard(model_card(Bundle.open(folder), "acme/bundle"))


def rows(card):
    """The cells of the card's tables, as a reader sees them. Markup other than a link shows as its kind."""
    found, in_table = [], False
    for token in MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(card.text):
        in_table = {"tbody_open": True, "tbody_close": False}.get(token.type, in_table)
        if in_table and token.type == "tr_open":
            found.append([])
        elif in_table and token.type == "inline":
            parts = [part for part in token.children if not part.type.startswith("link")]
            found[-1].append("".join(p.content if p.type == "text" else f"({p.type})" for p in parts))
    return found


def with_cards(tmp_path, *texts):
    """A bundle whose target and draft came with these model cards."""
    folder = bundles.write(tmp_path / "bundle")
    for role, text in zip(("target", "draft"), texts, strict=True):
        (tmp_path / role).mkdir()
        (tmp_path / role / "README.md").write_bytes(text.encode())
        carry_license(tmp_path / role, folder, Credit(role, "maker/model", "abc"))
    write_manifest(folder, Bundle.open(folder).manifest)
    return folder


@pytest.mark.parametrize(
    ("target", "draft", "overall", "each"),
    [
        ("license: mit", "license: [MIT]", "mit", ["mit", "MIT"]),
        ("license: mit", "license: apache-2.0", "other", ["mit", "apache-2.0"]),
        ("license: mit", "tags: [a]", "unknown", ["mit", "unknown"]),
        ("license: [", "license: {a: b}", "unknown", ["unknown", "unknown"]),
        ("- a list", "date: 2024-13-45", "unknown", ["unknown", "unknown"]),
        ('license: "a: b\\n---\\nc"', 'license: "a: b\\n---\\nc"', "other", ["a: b --- c"] * 2),
    ],
)
def test_the_front_matter_claims_only_what_holds_for_every_source(target, draft, overall, each, tmp_path):
    card = card_of(with_cards(tmp_path, f"---\n{target}\n---\n# A", f"\ufeff---\r\n{draft}\r\n---\r\n"))
    assert card.data.license == overall
    assert [row[3] for row in rows(card)[:2]] == each


def test_a_licence_of_the_makers_own_keeps_its_name_and_link(tmp_path):
    text = "---\nlicense: other\nlicense_name: research\nlicense_link: https://example.org/a(1)\n---\n"
    card = card_of(with_cards(tmp_path, text, text))
    assert (card.data.license_name, card.data.license_link) == ("research", "https://example.org/a(1)")
    assert "[research](https://example.org/a%281%29)" in card.text


def test_a_bundle_with_no_record_says_unknown(tmp_path):
    card = card_of(bundles.write(tmp_path))
    assert (card.data.license, card.data.base_model) == ("unknown", "maker/model")
    assert rows(card)[0] == ["target", "maker/model", "abc", "unknown", ""]
    assert rows(card)[2] == ["target", "cpu", "fp32", "0", "passed", "1e-05", "", ""]


def test_names_and_notes_stay_text_and_paths_stay_home(tmp_path):
    text = "a|b *c* _d_ `e` [f](g) ![h](i) <b> &amp; ~~j~~ {k}"
    manifest = Bundle.open(bundles.write(tmp_path)).manifest
    variant = dataclasses.replace(manifest.target.variants[0], check=Check("not run", note=f"{text}\n# \\"))
    target = dataclasses.replace(manifest.target, source=text, variants=(variant,))
    draft = dataclasses.replace(manifest.draft, source="/home/someone/small", revision=None)
    write_manifest(tmp_path, dataclasses.replace(manifest, target=target, draft=draft))
    card = card_of(tmp_path)
    assert [row[1] for row in rows(card)[:2]] == [f"{text} (a local folder)", "small (a local folder)"]
    assert rows(card)[2][4] == f"not run ({text} # \\)"
    assert card.data.base_model is None
    assert "someone" not in card.content


def test_pack_carries_the_licence_files_and_no_others(tmp_path):
    source = stock_models.save(tmp_path / "source")
    (source / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    carried = ["LICENSE (1).txt", "MODEL_LICENSE", "Notice", "USE_POLICY.md", "licence.md"]
    for name in [*carried, "license_plates.csv"]:
        (source / name).write_text(name)
    pack(source, tmp_path / "bundle")
    card = card_of(tmp_path / "bundle")
    assert rows(card)[0] == ["target", "source (a local folder)", "", "apache-2.0", ", ".join(carried)]
    assert "(licenses/target/LICENSE%20%281%29.txt)" in card.text
    assert (tmp_path / "bundle/licenses/target/Notice").read_text() == "Notice"


def test_an_adapter_brings_the_terms_of_its_base(tmp_path):
    import peft

    from specdec_export import export_bundle

    base, adapter = tiny.checkpoint(tmp_path / "base"), tmp_path / "adapter"
    (base / "README.md").write_text("---\nlicense: llama3.1\n---\n")
    (base / "LICENSE").write_text("Terms.")
    peft.get_peft_model(tiny.model(), peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(adapter)
    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(base)}))
    (adapter / "README.md").write_text("---\nlicense: mit\n---\n")
    export_bundle(adapter, tmp_path / "bundle", providers="cpu", precision="fp32", max_context=32)
    card = card_of(tmp_path / "bundle")
    assert card.data.license == "other"
    assert rows(card)[:2] == [
        ["target", "adapter (a local folder)", "", "mit", ""],
        ["target's base", "base (a local folder)", "", "llama3.1", "LICENSE"],
    ]
