"""What PyInstaller cannot find by reading specdec's imports."""

from pathlib import Path

from PyInstaller.utils.hooks import collect_data_files, copy_metadata

from specdec.backend import kernels
from specdec.installing import WHEELS, installed

binaries = [(str(kernels.library_path()), "specdec/backend/kernels")]
datas = collect_data_files("specdec", includes=["**/*.cuh", "**/*.html", "**/*.toml"])
# The key of the cache of compiled CUDA kernels is a hash of these sources.
datas += [(str(Path(kernels.__file__).parent / "cuda" / "*.py"), "specdec/backend/kernels/cuda")]
# llguidance reads its own version as it is imported.
for wheel in installed(*WHEELS, "llguidance"):
    datas += copy_metadata(wheel)
