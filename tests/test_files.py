import codecs

import pytest

from specdec import files
from specdec.errors import InvalidRequest

TEXT = "Où est le café?\n\n港 😀\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_every_way_to_save_a_text_reads_the_same(tmp_path, encoding, mark, newline):
    path = tmp_path / "prompt.txt"
    path.write_bytes((mark + TEXT.replace("\n", newline)).encode(encoding))
    assert files.read_text(path) == TEXT


def test_utf_32_is_not_taken_for_utf_16():
    assert files.decode_text(codecs.BOM_UTF32_LE + TEXT.encode("utf-32-le"), "it") == TEXT


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        ("a\ncafé au lait".encode("cp1252"), "not UTF-8 text: see byte 0xe9 in line 2"),
        (codecs.BOM_UTF8 + "a\né".encode("cp1252"), "not UTF-8 text: see byte 0xe9 in line 2"),
        (TEXT.encode("utf-16")[:-1], "not UTF-16"),
        (b"PK\x03\x04\x00\x00 some archive", "NUL bytes"),
    ],
)
def test_another_encoding_is_named_and_not_guessed(data, reason):
    with pytest.raises(InvalidRequest, match=reason):
        files.decode_text(data, "prompt.txt")


def test_unreadable_and_oversized_files(tmp_path, monkeypatch):
    for path in (tmp_path / "missing", tmp_path, "a\0b"):
        with pytest.raises(InvalidRequest, match="Cannot read"):
            files.read_text(path)
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 10)
    (tmp_path / "long").write_text("a" * 11)
    with pytest.raises(InvalidRequest, match="Split it"):
        files.read_text(tmp_path / "long")


def test_a_bad_line_has_its_number_and_loses_no_other(tmp_path):
    path = tmp_path / "prompts.jsonl"
    lines = ['{"a": "x\u2028y"}', "", "  ", "{broken", '\ufeff{"a": 2}', "[" * 100_000, '"last"']
    path.write_bytes("\r\n".join(lines).encode("utf-16"))
    values = dict(files.read_jsonl(path))
    assert str(values.pop(4)).startswith("Line 4 is not JSON")
    assert "nested too deeply" in str(values.pop(6))
    assert values == {1: {"a": "x\u2028y"}, 5: {"a": 2}, 7: "last"}
