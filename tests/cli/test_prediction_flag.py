import json


def test_a_prediction_comes_from_a_file_or_from_a_line(cli, tiny_bundle, library, tmp_path):
    (file := tmp_path / "old.txt").write_text("z" * 30 + "\r\n", encoding="utf-8-sig")
    (lines := tmp_path / "in.jsonl").write_text('{"prompt": "A"}\n{"prompt": "A", "prediction": "zzzzz"}\n')
    flags = ("--prediction", file, "--max-tokens=30", f"--logit-bias={library.tokenize('z')[-1]}=100")
    output = cli("generate", tiny_bundle, "--input", lines, *flags).stdout
    stats = [json.loads(line)["stats"] for line in output.splitlines()]
    assert [(s["accepted_prediction_tokens"], s["rejected_prediction_tokens"]) for s in stats] == [
        (30, 1),
        (5, 0),
    ]


def test_a_missing_file_is_refused_before_the_bundle_is_opened(cli):
    assert (
        "Cannot read 'absent.txt'" in cli("generate", "none", "A", "--prediction=absent.txt", code=1).stderr
    )
