"""Makes a Python environment of the parts of a kit that have arrived. It needs only the standard library.

python unpack.py ENVIRONMENT        with the Python that has the machine's own packages, such as PyTorch

Run it again whenever more parts lie beside it. It keeps a copy of the earlier ones.
"""

import hashlib
import io
import json
import re
import shutil
import site
import sys
import tarfile
import venv
from collections.abc import Iterable
from pathlib import Path
from typing import Any

INDEX = "index.json"
STATE = "kit.json"
"""In the environment: which items it has. gpu_check reads this."""
PATCH_MARK = "@at-"
"""A member of an archive called FILE@at-N is written into FILE, at offset N."""


def unpack(kit: Path, environment: Path, machine_sites: Iterable[Path]) -> bool:
    """Returns False if a part was damaged."""
    index = json.loads((kit / INDEX).read_bytes())
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    if index["python"] != python:
        sys.exit(
            f"The kit is for Python {index['python']}, and this is {python}. Pack it with --python {python}."
        )
    state = _open_environment(environment, index)
    store, packages = environment / "parts", environment / f"lib/python{python}/site-packages"
    intact = _take_parts(kit, store, index["parts"])

    # Without the links, no file that is unpacked can land among the machine's own packages.
    _remove_links(packages)
    state["missing"] = []
    for item in index["items"]:
        name, first = item["name"], index["items"][0]["name"]
        lacking = [part for part in parts_of(item, index) if not (store / part).exists()]
        if lacking or (name != first and first in state["missing"]):  # Later items build on the first.
            state["missing"].append(name)
            print(f"{name}: waits for {', '.join(lacking) or first}")
            continue
        if name not in state["unpacked"]:
            _extract(item, index, store, environment)
            state["unpacked"].append(name)
        print(f"{name}: ready")
    (environment / STATE).write_text(json.dumps(state, indent=1) + "\n", encoding="utf-8")
    _link_the_machines_packages(machine_sites, packages)
    if state["unpacked"]:
        print(f"Run: {environment / 'bin/python'} -m tools.gpu_check -o report.json")
    return intact


def parts_of(item: Any, index: Any) -> list[str]:
    size = index["part_size"]
    return list(index["parts"])[item["start"] // size : (item["end"] - 1) // size + 1]


def _open_environment(environment: Path, index: Any) -> dict[str, Any]:
    identity = hashlib.sha256(json.dumps(index).encode()).hexdigest()[:16]
    if (environment / STATE).exists():
        state: dict[str, Any] = json.loads((environment / STATE).read_bytes())
        if state["id"] == identity:
            return state
    if environment.exists() and any(environment.iterdir()):
        sys.exit(f"{environment} holds something other than this kit. Give a new folder.")
    venv.create(environment, symlinks=True)
    (environment / "parts").mkdir()
    state = {"id": identity, "cut down to": index["architecture"], "unpacked": [], "missing": []}
    (environment / STATE).write_text(json.dumps(state), encoding="utf-8")
    return state


def _take_parts(kit: Path, store: Path, hashes: dict[str, str]) -> bool:
    intact = True
    for name, expected in hashes.items():
        if (kit / name).exists() and not (store / name).exists():
            shutil.copyfile(kit / name, incoming := store / "incoming")
            if hashlib.sha256(incoming.read_bytes()).hexdigest() == expected:
                incoming.replace(store / name)
            else:
                print(f"{name} is damaged, or from another kit. Send it again.")
                intact = False
    return intact


def _extract(item: Any, index: Any, store: Path, environment: Path) -> None:
    content = b"".join((store / part).read_bytes() for part in parts_of(item, index))
    start = item["start"] % index["part_size"]
    with tarfile.open(fileobj=io.BytesIO(content[start : start + item["end"] - item["start"]])) as archive:
        for member in archive:
            name, is_patch, offset = tarfile.data_filter(member, str(environment)).name.partition(PATCH_MARK)
            if is_patch and (patch := archive.extractfile(member)):
                with (environment / name).open("r+b") as file:
                    file.seek(int(offset))
                    file.write(patch.read())
            else:
                archive.extract(member, environment, filter="data")


def _remove_links(folder: Path) -> None:
    for path in folder.iterdir():
        if path.is_symlink():
            path.unlink()
        elif path.is_dir():
            _remove_links(path)


def _link_the_machines_packages(machine_sites: Iterable[Path], packages: Path) -> None:
    """Link each in where the kit has none of that name.

    A search path would not do. ONNX Runtime looks for NVIDIA's wheels only beside itself, and specdec
    refuses a GPU if it sees the metadata of ONNX Runtime's CPU build too.
    """
    hidden = {"onnxruntime", *map(_distribution, packages.glob("*.dist-info"))}
    for machine_site in machine_sites:
        for path in machine_site.iterdir():
            if path.name != "onnxruntime" and _distribution(path) not in hidden:
                _link(path, packages / path.name)


def _distribution(path: Path) -> str | None:
    """The name of the distribution, if `path` is its metadata."""
    return re.sub(r"[_.]+", "-", path.name.split("-")[0]).lower() if path.suffix == ".dist-info" else None


def _link(source: Path, link: Path) -> None:
    if link.is_symlink():
        return
    if not link.exists():
        link.symlink_to(source)
    elif source.is_dir() and link.is_dir() and not (link / "__init__.py").exists():
        for child in source.iterdir():  # Several distributions share a namespace package, such as `cuda`.
            _link(child, link / child.name)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    sites = [Path(folder) for folder in site.getsitepackages() if Path(folder).is_dir()]
    destination = Path(sys.argv[1]).resolve()
    if destination == Path(sys.prefix).resolve():
        sys.exit("Run this with the machine's own Python, not with the kit's.")
    sys.exit(not unpack(Path(__file__).parent, destination, sites))
