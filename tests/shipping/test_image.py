"""The CPU image, built and run by buildah, which needs no daemon. `.ci/image.sh` prepares for it.

A container here is a chroot: it has the image's files, user and environment, and this machine's network.
"""

import json
import os
import re
import signal
import subprocess
import urllib.request
from pathlib import Path

import pytest

import stand_in_hub
from specdec import Engine
from specdec.backend.kernels import find_kernel

BASE = os.environ.get("SPECDEC_TEST_IMAGE_BASE")
ROOT = Path(__file__).parents[2]
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
MESSAGES = [{"role": "user", "content": "Hello"}]

pytestmark = [
    pytest.mark.install,
    pytest.mark.long,
    pytest.mark.skipif(not BASE, reason="needs SPECDEC_TEST_IMAGE_BASE, which .ci/image.sh makes"),
]


def output(*command):
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


class Container:
    def __init__(self, buildah, image, bundle):
        self.config = json.loads(output(*buildah, "inspect", "--type=image", image))["Docker"]["config"]
        self._name = output(*buildah, "from", "--pull-never", image)
        self._run = [*buildah, "run", "--isolation=chroot", f"--volume={bundle}:/bundle:ro"]

    def command(self, *words, **variables):
        return [*self._run, *(f"--env={k}={v}" for k, v in variables.items()), self._name, "--", *words]

    def run(self, *words, **variables):
        return output(*self.command(*words, **variables))


@pytest.fixture(scope="module")
def container(tiny_int8_bundle, tmp_path_factory):
    store = tmp_path_factory.mktemp("images")
    buildah = ["buildah", f"--root={store}/root", f"--runroot={store}/run", "--storage-driver=overlay"]
    try:
        base = output(*buildah, "from", "scratch")
        output(*buildah, "add", base, BASE, "/")
        output(*buildah, "config", "--env=PATH=/usr/sbin:/usr/bin", base)
        output(*buildah, "commit", "--rm", base, "localhost/base")
        output(
            *buildah,
            "build",
            "--isolation=chroot",
            "--format=docker",  # the other format has no health check
            "--pull-never",
            "--build-arg=BASE=localhost/base",
            f"--volume={CERTIFICATES}:{CERTIFICATES}:ro",  # so that pip trusts what this machine trusts
            f"--file={ROOT}/docker/cpu.Dockerfile",
            "--tag=localhost/specdec",
            ROOT,
        )
        yield Container(buildah, "localhost/specdec", tiny_int8_bundle)
    finally:
        output(*buildah, "rm", "--all")
        output(*buildah, "rmi", "--all", "--force")


@pytest.fixture(scope="module")
def expected(tiny_int8_bundle):
    with Engine.load(tiny_int8_bundle) as engine:
        return engine.generate(MESSAGES, max_tokens=16).text


def test_it_has_the_kernel_and_neither_root_nor_torch(container):
    program = (
        "import importlib.util, os, specdec\n"
        "print(os.getuid(), specdec.Engine.load('/bundle').kernel, importlib.util.find_spec('torch'))"
    )
    assert container.run("python", "-c", program).split() == ["10001", find_kernel().variant, "None"]


def test_its_own_command_refuses_to_serve_without_a_key(container):
    command = container.command(*container.config["Entrypoint"], *container.config["Cmd"], "--port=0")
    ended = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120)
    assert ended.returncode and "SPECDEC_ALLOW_NO_KEY=1" in ended.stderr


def test_its_own_command_serves_and_its_health_check_follows(container, expected, tmp_path):
    config = container.config
    # The shell tells its process id, which the server keeps. The last two flags override the image's.
    words = ["sh", "-c", 'echo $$; exec "$@" 2>&1', "sh", *config["Entrypoint"], *config["Cmd"]]
    command = container.command(*words, "--host=127.0.0.1", "--port=0", SPECDEC_API_KEY="key")
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as server:
        process_id = int(server.stdout.readline())
        try:
            log = []
            while not log or not (ready := re.match(r"Serving (\S+) at (\S+)", log[-1])):
                log.append(server.stdout.readline())
                assert log[-1], log
            model, url = ready.groups()
            check = [word.replace("http://127.0.0.1:8000", url) for word in config["Healthcheck"]["Test"][1:]]
            assert url in check[-1]
            container.run(*check)
            body = json.dumps({"model": model, "messages": MESSAGES, "max_tokens": 16}).encode()
            headers = {"Content-Type": "application/json", "Authorization": "Bearer key"}
            client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with client.open(urllib.request.Request(f"{url}/v1/chat/completions", body, headers)) as response:
                assert json.load(response)["choices"][0]["message"]["content"] == expected
        finally:
            if server.poll() is None:
                os.kill(process_id, signal.SIGTERM)
    assert server.returncode == 0
    assert subprocess.run(container.command(*check), capture_output=True).returncode != 0


def test_it_pushes_a_bundle_and_runs_one_from_the_hub(container, expected):
    """The image has the newest huggingface_hub. The other tests have the one that transformers allows."""
    with stand_in_hub.running() as hub:
        container.run("specdec", "push", "/bundle", "acme/tiny", **hub.variables())
        container.run("specdec", "push", "/bundle", "acme/tiny", "--force", "--public", **hub.variables())
        stranger = hub.variables(token="")
        answer = container.run(
            "specdec", "generate", "acme/tiny", "Hello", "--max-tokens=16", "--json", **stranger
        )
        assert json.loads(answer)["text"] == expected
        container.run("hf", "download", "acme/tiny", "--local-dir=/tmp/downloaded", **stranger)
        container.run("cmp", "/bundle/target/reference.npz", "/tmp/downloaded/target/reference.npz")
    # Downloads from the real hub write here too.
    program = "import os, huggingface_hub.constants as hub; os.makedirs(hub.HF_XET_CACHE, exist_ok=True)"
    container.run("python", "-c", program)
