"""The commands and the server, as real processes."""

import json

from tools.live_server import events, specdec_server

PROMPT = "~ %PATH% $PATH * café 模型"
FLAGS = ("--temperature", 0, "--max-tokens", 12, "--threads", 1)
# On Windows only a process with the same console could send it Ctrl-Break, and a test may have none.
SIGNAL_ITSELF = """
import os, signal, threading, time
def watch():
    while not os.path.exists({file!a}):
        time.sleep(0.05)
    signal.raise_signal(getattr(signal, "SIGBREAK", signal.SIGTERM))
threading.Thread(target=watch, daemon=True).start()
"""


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


def test_the_server_streams_and_stops_when_asked(bundle, engine, tmp_path):
    stop = tmp_path / "stop"
    with specdec_server(bundle, "--threads", 1, prelude=SIGNAL_ITSELF.format(file=str(stop))) as server:
        body = {"messages": [{"role": "user", "content": PROMPT}], "temperature": 0, "max_tokens": 12}
        with server.send("/v1/chat/completions", body | {"stream": True}) as connection:
            deltas = [event["choices"][0]["delta"] for event in events(connection.getresponse())]
        assert "".join(delta.get("content") or "" for delta in deltas) == answer(engine)
        stop.touch()
        assert server.process.wait(120) == 0 and "Traceback" not in server.log
