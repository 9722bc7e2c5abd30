"""The commands and the server, as real processes."""

import http.client
import json
import re
import signal
import subprocess
import sys

PROMPT = "~ %PATH% $PATH * café 模型"
FLAGS = ("--temperature", 0, "--max-tokens", 12, "--threads", 1)


def answer(engine, **options):
    return engine.generate(
        [{"role": "user", "content": PROMPT}], temperature=0, max_tokens=12, **options
    ).text


def test_a_prompt_and_its_answer_pass_unchanged(specdec, bundle, engine):
    regex = r"模\né[a-z]{3}"
    assert specdec("generate", bundle, PROMPT, "--regex", regex, *FLAGS) == answer(engine, regex=regex) + "\n"
    result = json.loads(specdec("generate", bundle, PROMPT, "--json", "--raw", *FLAGS))
    assert result["token_ids"] == engine.generate(PROMPT, temperature=0, max_tokens=12).token_ids


def test_a_chat_reads_a_pipe_as_utf_8(specdec, bundle, engine):
    assert specdec("chat", bundle, *FLAGS, stdin=f"{PROMPT}\r\n".encode()) == answer(engine) + "\n"


def test_a_file_of_prompts_is_answered_once(specdec, bundle, engine, tmp_path):
    prompts, answers = tmp_path / "prompts.jsonl", tmp_path / "answers.jsonl"
    prompts.write_text(json.dumps({"prompt": PROMPT}, ensure_ascii=False) + "\n", encoding="utf-16")
    for _ in range(2):
        specdec("generate", bundle, "--input", prompts, "--output", answers, *FLAGS)
    assert json.loads(answers.read_bytes())["text"] == answer(engine)


def test_doctor_and_bench_run(specdec, bundle, engine):
    assert engine.kernel in specdec("doctor", bundle)
    flags = ("--limit", 1, "--task", "code", "--mode", "off", "--mode", "auto", "--max-tokens", 4)
    assert len(json.loads(specdec("bench", bundle, *flags, "--json"))["runs"]) == 2


def test_the_server_streams_and_stops_when_asked(command, bundle, engine):
    on_windows = sys.platform == "win32"
    own_group = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP} if on_windows else {}
    serve = [*command, "serve", bundle, "--port", "0", "--threads", "1"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **own_group) as server:
        try:
            port = next(found[1] for line in server.stdout if (found := re.search(rb"0\.1:(\d+)\n", line)))
            body = {"messages": [{"role": "user", "content": PROMPT}], "temperature": 0, "max_tokens": 12}
            connection = http.client.HTTPConnection("127.0.0.1", int(port), timeout=300)
            headers = {"Content-Type": "application/json"}
            connection.request("POST", "/v1/chat/completions", json.dumps(body | {"stream": True}), headers)
            events = [
                json.loads(line[6:]) for line in connection.getresponse() if line.startswith(b"data: {")
            ]
            assert "".join(e["choices"][0]["delta"].get("content") or "" for e in events) == answer(engine)

            server.send_signal(signal.CTRL_BREAK_EVENT if on_windows else signal.SIGTERM)
            assert b"Traceback" not in server.communicate(timeout=60)[0] and server.returncode == 0
        finally:
            server.kill()
