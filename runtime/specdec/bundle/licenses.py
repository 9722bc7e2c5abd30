"""The licence of each model that a bundle is made from. It travels in the bundle's folder `licenses/`."""

import dataclasses
import json
import logging
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from specdec.bundle.hf_config import read_config
from specdec.bundle.license_texts import is_license_text, is_named_like_a_license
from specdec.bundle.manifest import Bundle, is_plain_path

logger = logging.getLogger(__name__)

CARD = "README.md"
RECORD = "source.json"
LICENSE_FILES = (
    "LICEN[CS]E*",
    "*[-_]LICEN[CS]E*",
    "[Ll]icen[cs]e",
    "[Ll]icen[cs]e.*",
    "NOTICE*",
    "[Nn]otice",
    "[Nn]otice.*",
    "COPYING*",
    "USE_POLICY*",
)
"""What is fetched of a checkpoint on the hub, to be searched for licence texts."""

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*$", re.DOTALL | re.MULTILINE)
_WEB_ADDRESS = re.compile(r"https?://[!-~]+")


@dataclass(frozen=True)
class Credit:
    """One source of a bundle. The licence fields are those of its model card, and None where it is silent."""

    role: str
    """`target` or `draft`. The model under an adapter is `target-base` or `draft-base`."""
    name: str
    revision: str | None
    """The commit on the hub. None for a folder."""
    license: str | None = None
    license_name: str | None = None
    license_link: str | None = None

    @property
    def folder(self) -> str:
        return f"licenses/{self.role}"

    def files_in(self, bundle: Bundle) -> list[str]:
        """Its LICENSE, NOTICE and the like."""
        names = (name for name in bundle.manifest.files if name.startswith(f"{self.folder}/"))
        return [name for name in names if name != f"{self.folder}/{RECORD}"]


def carry_license(source: Path, bundle: Path, credit: Credit) -> None:
    """Copy the licence texts in `source` into a bundle under way, and record what its card says."""
    credit = _with_license(credit, _front_matter(source / CARD, credit.name))
    destination = bundle / credit.folder
    destination.mkdir(parents=True)
    for path in license_files(source, credit.name):
        shutil.copyfile(path, destination / path.name)
    record = json.dumps(dataclasses.asdict(credit), indent=2)
    (destination / RECORD).write_text(record + "\n", encoding="utf-8")


def license_files(source: Path, name: str) -> list[Path]:
    """The licence texts in the folder of the checkpoint `name`."""
    texts = []
    for path in source.iterdir():
        if not (is_named_like_a_license(path.name) and path.is_file() and is_plain_path(path.name)):
            continue
        if is_license_text(path):
            texts.append(path)
        else:
            logger.warning("%r of %r is not a licence text, so the bundle leaves it out.", path.name, name)
    return texts


def license_fields(source: Path, name: str) -> dict[str, Any]:
    """What the checkpoint's card says of its licence."""
    fields = _front_matter(source / CARD, name)
    return {key: fields[key] for key in ("license", "license_name", "license_link") if key in fields}


def read_credits(bundle: Bundle) -> list[Credit]:
    """Every source, the target first. A bundle with no `licenses/` has sources of unknown licence."""

    def record(role: str) -> dict[str, Any]:
        name = f"licenses/{role}/{RECORD}"
        return read_config(bundle.path(name)) if name in bundle.manifest.files else {}

    credits = []
    for role, model in bundle.manifest.by_role.items():
        credits.append(_with_license(Credit(role, model.source, model.revision), record(role)))
        if base := record(f"{role}-base"):
            credit = Credit(f"{role}-base", _text(base.get("name")) or "unknown", _text(base.get("revision")))
            credits.append(_with_license(credit, base))
    return credits


def _with_license(credit: Credit, fields: dict[str, Any]) -> Credit:
    link = _text(fields.get("license_link"))
    return dataclasses.replace(
        credit,
        license=_text(fields.get("license")),
        license_name=_text(fields.get("license_name")),
        license_link=link if link and _WEB_ADDRESS.fullmatch(link) else None,  # a path would lead nowhere
    )


def _text(value: Any) -> str | None:
    if isinstance(value, list):  # a card may name several licences
        value = ", ".join(item for item in value if isinstance(item, str))
    return value.strip() or None if isinstance(value, str) else None


def _front_matter(card: Path, name: str) -> dict[str, Any]:
    """The YAML at the top of a model card. A broken card is no reason to stop an export."""
    text = card.read_text(encoding="utf-8-sig", errors="replace") if card.is_file() else ""
    match = _FRONT_MATTER.match(text)
    try:
        fields = yaml.safe_load(match[1]) if match else None
    except (yaml.YAMLError, ValueError, RecursionError):  # ValueError is for a date that does not exist
        logger.warning("The %s of %r does not begin with valid YAML, so its licence is unknown.", CARD, name)
        return {}
    return fields if isinstance(fields, dict) else {}
