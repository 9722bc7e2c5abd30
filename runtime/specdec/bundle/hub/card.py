"""The model card of a published bundle: its sources, their licences, its self-checks, and how to run it."""

import re
from collections.abc import Iterable, Sequence
from pathlib import PureWindowsPath
from typing import Any
from urllib.parse import quote

import yaml

from specdec.bundle.licenses import Credit, read_credits
from specdec.bundle.manifest import Bundle, Variant
from specdec.bundle.vision import Encoder

UNKNOWN = "unknown"
LICENSE_ID = re.compile(r"[a-z0-9][a-z0-9.+_-]*")

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_EXTRAS = {"cpu": "cpu", "cuda": "gpu", "tensorrt": "tensorrt", "webgpu": "webgpu"}

_CARD = """\
---
{metadata}---

# {title}

This is {target} as ONNX graphs for specdec, which runs exact speculative decoding on ONNX Runtime.
{drafter} drafts tokens and the target checks them, so the text is the target's own.
The context is {context:,} tokens.

## How to run it

Install specdec with the extra {extras}, as its README says. The package `specdec` on PyPI is another project.
The first use downloads {megabytes:,.0f} MB.

```sh
specdec generate {repository} "Why is the sky blue?" --max-tokens 64
specdec serve {repository}  # OpenAI's API; needs the extra `serve`
```

```python
from specdec import Engine

with Engine.load("{repository}") as engine:
    print(engine.generate("The sky is blue because", max_tokens=64).text)
```

## Sources and licences

These files are modified forms of the models below: converted to ONNX, in the precisions of the next table.
The licence of each is the one that its own card named when this bundle was made.
`unknown` means that none was recorded, not that the model is free to use.{stated}

{sources}

## Graphs and self-check

The export compares each graph's logits with those of transformers on a sample text.
`lossy` means that they differ by more than is usual for the precision.
A lossy draft can cost speed, but never changes the text.

{graphs}

`specdec doctor {repository}` checks the files and the graphs on your machine.
"""


def model_card(bundle: Bundle, repository: str, license: str | None = None) -> str:
    """The README.md of `repository`. `license` is the publisher's own word for the bundle as a whole."""
    manifest, credits = bundle.manifest, read_credits(bundle)
    extras = dict.fromkeys(f"`{_EXTRAS[variant.provider]}`" for variant in manifest.target.variants)
    graphs = [
        _graph_row(bundle, role, variant)
        for role, model in manifest.by_role.items()
        for variant in model.variants
    ]
    graphs += [
        _encoder_row(bundle, role, encoder)
        for role, model in manifest.by_role.items()
        for encoder in (model.vision.encoders if model.vision else ())
    ]
    drafter = "small draft model" if manifest.draft else "trained head" if manifest.head else None
    return _CARD.format(
        metadata=yaml.safe_dump(_metadata(credits, license), sort_keys=False),
        title=_plain(repository.rpartition("/")[2]),
        target=_source(credits[0]),
        drafter=f"A {drafter}, or a lookup in the text," if drafter else "A lookup in the text",
        context=manifest.target.context_length,
        extras=" or ".join(extras),
        megabytes=sum(file.size for file in manifest.files.values()) / 1e6,
        repository=repository,
        stated=f"\nThe publisher gives the bundle's licence as {_plain(license)}." if license else "",
        sources=_table(
            "model | source | revision | licence | licence files",
            [_source_row(bundle, credit) for credit in credits],
        ),
        graphs=_table(
            "model | provider | precision | MB | self-check | largest difference | KL | same top token",
            graphs,
        ),
    )


def _metadata(credits: Sequence[Credit], license: str | None) -> dict[str, Any]:
    metadata: dict[str, Any] = {"license": license} if license else _common_license(credits)
    # The draft is left out: the hub takes several base models to mean a merge of their weights.
    if parent := next((c for c in credits if c.role.startswith("target") and _is_on_hub(c)), None):
        relation = "quantized" if parent.role == "target" else "finetune"
        metadata |= {"base_model": parent.name, "base_model_relation": relation}
    return metadata | {
        "library_name": "specdec",
        "pipeline_tag": "text-generation",
        "tags": ["onnx", "onnxruntime", "speculative-decoding"],
    }


def _common_license(credits: Sequence[Credit]) -> dict[str, str]:
    """The hub's field holds one id. It may claim only what is true of every source."""
    terms = {((credit.license or UNKNOWN).lower(), credit.license_name) for credit in credits}
    if any(license == UNKNOWN for license, _ in terms):
        return {"license": UNKNOWN}
    (license, name), *others = terms
    if others or not LICENSE_ID.fullmatch(license):
        return {"license": "other"}
    fields = {"license": license}
    if license == "other" and name and LICENSE_ID.fullmatch(name):
        fields["license_name"] = name
        if link := credits[0].license_link:
            fields["license_link"] = link
    return fields


def _is_on_hub(credit: Credit) -> bool:
    return credit.revision is not None and _HUB_NAME.fullmatch(credit.name) is not None


def _source(credit: Credit) -> str:
    if _is_on_hub(credit):
        return _link(credit.name, f"https://huggingface.co/{credit.name}")
    name = PureWindowsPath(credit.name).name  # the last part alone, after either kind of slash
    return f"{_plain(name)} (a local folder)"


def _source_row(bundle: Bundle, credit: Credit) -> list[str]:
    license = credit.license_name or credit.license or UNKNOWN
    return [
        credit.role.replace("-base", "'s base"),
        _source(credit),
        _plain(credit.revision or ""),
        _link(license, credit.license_link) if credit.license_link else _plain(license),
        ", ".join(_link(name.rpartition("/")[2], quote(name)) for name in credit.files_in(bundle)),
    ]


def _encoder_row(bundle: Bundle, role: str, encoder: Encoder) -> list[str]:
    size = f"{sum(file.size for file in bundle.files_of(encoder).values()) / 1e6:,.0f}"
    kl = "" if encoder.kl is None else f"{encoder.kl:.2g}"
    return [f"{role}'s vision encoder", encoder.provider, encoder.precision, size, "passed", "", kl, ""]


def _graph_row(bundle: Bundle, role: str, variant: Variant) -> list[str]:
    check = variant.check
    figures = ((check.max_difference, ".2g"), (check.kl, ".2g"), (check.top_agreement, ".1%"))
    return [
        role,
        variant.provider,
        variant.precision,
        f"{sum(file.size for file in bundle.files_of(variant).values()) / 1e6:,.0f}",
        f"{check.status} ({_plain(check.note)})" if check.note else check.status,
        *("" if value is None else format(value, style) for value, style in figures),
    ]


def _table(heading: str, rows: Iterable[Sequence[str]]) -> str:
    rule = " | ".join("---" for _ in heading.split("|"))
    return "\n".join(f"| {line} |" for line in (heading, rule, *map(" | ".join, rows)))


def _link(text: str, address: str) -> str:
    return f"[{_plain(text)}]({quote(address, safe='%/:?#=&+@,;')})"


def _plain(text: str) -> str:
    """Other people's text on one line, escaped so that Markdown shows it as it is."""
    line = "".join(character if character.isprintable() else " " for character in text)
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", line)
