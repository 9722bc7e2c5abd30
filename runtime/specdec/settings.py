"""The options of the engine, which `Engine.load` takes. declaration.py says what is derived from them."""

import os
from dataclasses import dataclass
from typing import TypedDict

from specdec.declaration import check_options, option
from specdec.errors import InvalidRequest

PROVIDER_NAMES = ("cpu", "cuda", "tensorrt", "webgpu")

FilePath = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """The keyword arguments of `Engine.load`, checked, with defaults for those that were left out."""

    provider: str = option("auto", "Where the target runs.", flag_choices=("auto", *PROVIDER_NAMES))
    draft_provider: str | None = option(
        None, "Where the draft model runs. Default: with the target.", flag_choices=PROVIDER_NAMES
    )
    threads: int | None = option(
        None, "The most CPU threads. Default: the fast cores that this process may use.", low=1, high=1024
    )
    draft_threads: int | None = option(None, "CPU threads of the draft model.", low=1, high=1024)
    device_id: int = option(0, "Which GPU.")
    max_context: int | None = option(
        None, "Tokens of prompt and answer together. Default: the model's limit.", low=2
    )
    max_sequences: int | None = option(None, "Requests that run at once.", low=1, high=64)
    max_queue: int = option(64, "Requests that may wait for their turn.")
    memory_limit: int | None = option(None, "Memory budget, such as 4GB.", low=1, syntax="size")
    cache_dir: FilePath | None = option(
        None, "Where downloads, exports and TensorRT engines are kept.", syntax="folder"
    )
    reproducible: bool | None = option(
        None, "The same text at any cost. Default: on, but on a GPU only where it is free."
    )
    prefix_cache: bool = option(True, "Reuse the cache of a prompt's known beginning.")
    prefix_cache_dir: FilePath | None = option(
        None, "A folder in which cached prefixes survive a restart. It holds users' text.", syntax="folder"
    )
    prefix_cache_size: int | None = option(
        None, "The most that cached prefixes may take in that folder, such as 20GB.", low=1, syntax="size"
    )
    public_prefixes: FilePath | None = option(
        None, "A JSON Lines file of prompts that stay cached, and that all callers share.", syntax="file"
    )
    graph_capture: bool = option(True, "Replay captured GPU graphs.")
    paged_cache: bool = option(True, "Use a paged cache wherever the card and the bundle allow it.")
    kv_cache_dtype: str = option(
        "auto",
        "How the target's cache is stored. int8 is for the CPU kernel. Default: auto, as exported.",
        choices=("auto", "int8"),
    )
    cuda_kernel: bool | None = option(
        None, "Run specdec's own CUDA operators. Default: on, wherever the card and the bundle allow it."
    )
    max_image_size: int | None = option(
        None, "Scale images down to about this many pixels a side. Default: the model's own size.", low=16
    )
    chat_template: FilePath | None = option(
        None, "A Jinja or JSON file that replaces the bundle's template.", syntax="file"
    )
    tool_call_parser: str = option("auto", "The form of tool calls. Default: auto, from the chat template.")
    reasoning_parser: str = option("auto", "The form of reasoning. Default: auto, from the chat template.")

    def __post_init__(self) -> None:
        check_options(self)
        self._check_disk_cache()
        if self.public_prefixes is not None and not self.prefix_cache:
            raise InvalidRequest("public_prefixes has no use with prefix_cache=False. Leave one of them out.")

    def _check_disk_cache(self) -> None:
        if self.prefix_cache_dir is None:
            if self.prefix_cache_size is not None:
                raise InvalidRequest(
                    "prefix_cache_size limits the folder prefix_cache_dir, which is not given. "
                    "Give that too, or leave the size out."
                )
            return
        if not os.fspath(self.prefix_cache_dir):  # an empty path would put users' text in the working folder
            raise InvalidRequest("prefix_cache_dir is empty. Give a folder, or leave it out.")
        if not self.prefix_cache:
            raise InvalidRequest(
                "prefix_cache_dir has no use with prefix_cache=False. Leave one of them out."
            )
        if self.prefix_cache_size is None:
            raise InvalidRequest(
                "prefix_cache_dir needs a limit. Give prefix_cache_size, the bytes that the folder may take."
            )


class EngineOptions(TypedDict, total=False):
    """The keywords of `Engine.load`. tools/keywords.py writes this list from `EngineSettings`."""

    provider: str
    draft_provider: str | None
    threads: int | None
    draft_threads: int | None
    device_id: int
    max_context: int | None
    max_sequences: int | None
    max_queue: int
    memory_limit: int | None
    cache_dir: FilePath | None
    reproducible: bool | None
    prefix_cache: bool
    prefix_cache_dir: FilePath | None
    prefix_cache_size: int | None
    public_prefixes: FilePath | None
    graph_capture: bool
    paged_cache: bool
    kv_cache_dtype: str
    cuda_kernel: bool | None
    max_image_size: int | None
    chat_template: FilePath | None
    tool_call_parser: str
    reasoning_parser: str
