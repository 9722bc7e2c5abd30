"""tools/benchmarks/image_race.py, at a small size."""

from click.testing import CliRunner

from tools.benchmarks import image_race


def test_speculation_on_and_off_get_the_same_work(smolvlm):
    flags = "--pictures 3 --max-tokens 5 --context 1024 --threads 1"
    result = CliRunner().invoke(image_race.main, [str(smolvlm), *flags.split()])
    assert result.exit_code == 0, result.exception
    on, off = ([cell.strip() for cell in line.split("|")[1:4]] for line in result.stdout.splitlines()[2:])
    assert (on[0], off[0]) == (image_race.AUTO, "specdec, speculation off")
    assert on[1:] == off[1:] and on[2] == "15"
