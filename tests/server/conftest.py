import warnings
from collections.abc import Iterator
from pathlib import Path

import openai
import pytest

import tide_model
from server.support import in_a_thread
from specdec.engine import Engine
from specdec.server import ServerSettings, create_app
from tools.live_server import LiveServer, specdec_server


@pytest.fixture(autouse=True)
def legacy_completions() -> None:
    """The openai client warns at each use of /v1/completions."""
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)


@pytest.fixture(scope="session")
def server(tiny_bundle: Path) -> Iterator[LiveServer]:
    flags = ("--model-name", "tiny", "--threads", 1, "--max-sequences", 4, "--max-body-bytes", "100kB")
    with specdec_server(tiny_bundle, *flags) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def client(server: LiveServer) -> Iterator[openai.OpenAI]:
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, timeout=120) as client:
        yield client


@pytest.fixture(scope="session")
def library(tiny_bundle: Path) -> Iterator[Engine]:
    """The same model with no server in between: the source of right answers."""
    with Engine.load(tiny_bundle, threads=1, max_sequences=4) as engine:
        yield engine


@pytest.fixture(scope="session")
def endless(library: Engine) -> dict[str, int]:
    """A logit_bias under which only max_tokens ends a text."""
    return {str(token): -100 for token in library.manifest.end_tokens}


@pytest.fixture(scope="session")
def tide_engine(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Engine]:
    with tide_model.engine(tmp_path_factory.mktemp("tide")) as engine:
        yield engine


@pytest.fixture(scope="session")
def tide_url(tide_engine: Engine) -> Iterator[str]:
    """A server of the model that reasons and calls tools, on a thread of this process."""
    with in_a_thread(create_app(tide_engine, ServerSettings("tide"))) as url:
        yield url


@pytest.fixture(scope="session")
def tide_client(tide_url: str) -> Iterator[openai.OpenAI]:
    with openai.OpenAI(base_url=f"{tide_url}/v1", api_key="unused", max_retries=0) as client:
        yield client
