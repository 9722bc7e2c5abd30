"""Two Ray Serve replicas, one of them killed under load.

A Ray head asks cloud metadata addresses where it is, even with usage statistics and the dashboard off. So
the cluster runs in a network namespace that has only loopback, or not at all. This file is also the
program that runs in there.
"""

import importlib.util
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import psutil
import pytest

from server.support import ISOLATED, assert_isolated, can_isolate
from specdec import BundleError, InvalidRequest

PROMPTS = [f"Count from {number}:" for number in range(6)]
OPTIONS = {"max_tokens": 40, "temperature": 1, "seed": 3}


@pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs the extra `ray`")
@pytest.mark.long
def test_a_replica_dies_under_load_and_no_request_is_lost(tiny_bundle, library, tmp_path):
    if not can_isolate():
        pytest.skip("needs unshare, ip and the right to make namespaces")
    report_file = tmp_path / "report.json"
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with tempfile.TemporaryDirectory() as scratch:  # tmp_path is too long to hold Unix sockets
        command = [*ISOLATED, sys.executable, __file__, tiny_bundle, scratch, report_file]
        environment = (
            os.environ | settings | {"SPECDEC_API_KEY": "sesame", "PYTHONPATH": os.pathsep.join(sys.path)}
        )
        run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert run.returncode == 0, run.stderr[-4000:]
    report = json.loads(report_file.read_text())
    expected = {prompt: library.generate(prompt, **OPTIONS).text for prompt in PROMPTS}
    assert len(report["answers"]) >= 36
    assert [text for _, text in report["answers"]] == [expected[prompt] for prompt, _ in report["answers"]]
    assert report["streamed"] == expected[PROMPTS[0]]
    before, after = set(report["before"]), set(report["after"])
    assert (len(before), len(after), before - after) == (2, 2, {report["killed"]})
    assert report["keyless_status"] == 401
    assert set(report["flood"]) == {"answered", "rate_limit_exceeded"}
    assert report["returned"] == [True] * 12 and report["fetched"]
    assert report["was_cancelled"]


@pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs the extra `ray`")
@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
def test_a_replica_needs_a_key_or_the_opt_out(monkeypatch):
    from specdec.server.ray_serve import Arguments, Replica

    monkeypatch.delenv("SPECDEC_API_KEY", raising=False)
    with pytest.raises(InvalidRequest, match=r"SPECDEC_API_KEY.*allow_no_key=true"):
        Replica(Arguments(bundle="no-such-bundle"))
    with pytest.raises(BundleError, match="no-such-bundle"):
        Replica(Arguments(bundle="no-such-bundle", allow_no_key="true"))


def own_port(client, through_rays_proxy):
    """Chats return to their replica on either way in, and the front's own port limits its clients."""
    stalled = socket.create_connection(("127.0.0.1", 8080), timeout=60)
    returned = []
    for number in range(12):
        chat, way = (
            [{"role": "user", "content": f"Question {number}. " * 9}],
            (client, through_rays_proxy)[number % 2],
        )
        first = way.chat.completions.create(model="tiny", messages=chat, max_tokens=2, user="me")
        second = client.chat.completions.create(model="tiny", messages=chat * 2, max_tokens=2, user="me")
        returned.append(second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens // 2)
    made = [client.responses.create(model="tiny", input=f"Hi {n}", max_output_tokens=2) for n in range(6)]
    fetched = all(through_rays_proxy.responses.retrieve(each.id).id == each.id for each in made)
    with client.completions.create(
        model="tiny", prompt="a", max_tokens=500, n=8, stream=True, extra_body={"ignore_eos": True}
    ) as stream:
        next(stream)
    assert stalled.recv(1) == b""
    headers = {"x-api-key": "sesame"}
    metrics = "".join(httpx.get("http://127.0.0.1:8080/metrics", headers=headers).text for _ in range(16))
    cancelled = re.search(r'finished_total.*"cancelled"', metrics)
    return {"returned": returned, "fetched": fetched, "was_cancelled": bool(cancelled)}


def exercise(bundle, folder):
    import ray
    from ray import serve

    from specdec.server.ray_serve import build

    ray.init(
        address="local", num_cpus=2, include_dashboard=False, object_store_memory=80 << 20, _temp_dir=folder
    )
    serve.start(http_options={"host": "127.0.0.1", "port": 8000})
    sizes = {"replicas": "2", "max_sequences": "4", "max_queue": "4"}
    serve.run(build({"bundle": bundle, "model_name": "tiny", "port": "8080"} | sizes))
    # Ray does not repeat a request whose replica died under it. The client does, as it would by default.
    client = openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="sesame", max_retries=4, timeout=120)
    answers, enough = [], threading.Event()

    def keep_asking(prompt):
        while not enough.is_set():
            answers.append(
                (prompt, client.completions.create(model="tiny", prompt=prompt, **OPTIONS).choices[0].text)
            )

    def ask_once(prompt):
        try:
            client.with_options(max_retries=0).completions.create(
                model="tiny", prompt=prompt, max_tokens=300, extra_body={"ignore_eos": True}
            )
        except openai.APIStatusError as error:
            return error.code
        return "answered"

    def replicas():
        named = psutil.process_iter(["cmdline"])
        return [p.pid for p in named if "ServeReplica:default:specdec" in " ".join(p.info["cmdline"] or ())]

    def healthy():
        return serve.status().applications["default"].deployments["specdec"].replica_states == {"RUNNING": 2}

    def wait_for(condition):
        while not condition() and not any(client.done() for client in clients):
            time.sleep(0.1)

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        clients = [pool.submit(keep_asking, prompt) for prompt in PROMPTS]
        try:
            wait_for(lambda: len(answers) >= 12)
            before = replicas()
            psutil.Process(before[0]).kill()
            count = len(answers)
            wait_for(lambda: len(answers) >= count + 24)
        finally:
            enough.set()
    for finished in clients:
        finished.result()
    while not (len(set(replicas()) - {before[0]}) == 2 and healthy()):
        time.sleep(0.2)
    stream = client.completions.create(model="tiny", prompt=PROMPTS[0], stream=True, **OPTIONS)
    streamed = "".join(chunk.choices[0].text for chunk in stream)
    with pytest.raises(openai.APIStatusError) as keyless:
        client.with_options(api_key="wrong").models.list()
    report = {"answers": answers, "streamed": streamed, "keyless_status": keyless.value.status_code}
    report |= own_port(client.with_options(base_url="http://127.0.0.1:8080/v1"), client)
    with ThreadPoolExecutor(48) as pool:
        report["flood"] = list(pool.map(ask_once, PROMPTS * 8))
    return report | {"before": before, "killed": before[0], "after": replicas()}


if __name__ == "__main__":
    assert_isolated()
    Path(sys.argv[3]).write_text(json.dumps(exercise(*sys.argv[1:3])))
