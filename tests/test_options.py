"""An option is declared once, and its checks, keyword, flag, variable and field follow from that."""

import click
import numpy as np
import pytest
from click.testing import CliRunner

from specdec import InvalidRequest
from specdec.cli.common import engine_options
from specdec.declaration import declared_options
from specdec.options import Options
from specdec.server.protocols.fields import Body
from specdec.settings import EngineSettings
from tools import keywords

DECLARED = [
    pytest.param(owner, option, id=name)
    for owner in (Options, EngineSettings)
    for name, option in declared_options(owner).items()
]


def load_arguments(*flags, **environment):
    """What a command would pass to `Engine.load`."""

    @click.command()
    @engine_options
    def command(load):
        return load

    variables = {"SPECDEC_CACHE_DIR": None} | environment
    result = CliRunner().invoke(command, flags, env=variables, standalone_mode=False, catch_exceptions=False)
    return result.return_value


@pytest.mark.parametrize("keyword_list", keywords.KEYWORD_LISTS, ids=lambda each: each.typed_dict)
def test_the_keyword_lists_are_up_to_date(keyword_list):
    source = keyword_list.path.read_text(encoding="utf-8")
    assert source == keywords.updated_source(keyword_list), "Run python -m tools.keywords."


@pytest.mark.parametrize(("owner", "option"), DECLARED)
def test_a_wrong_type_or_a_number_out_of_bounds_is_refused_by_name(owner, option):
    wrong = [object()]
    if option.kinds in ((int,), (float,)):
        wrong += [True, "1", float("nan"), option.low - 1]
        wrong += [option.high + 1] if option.high < float("inf") else []
    for value in wrong:
        with pytest.raises(InvalidRequest, match=f"^{option.name} must be "):
            owner(**{option.name: value})


def test_numpy_scalars_are_numbers():
    assert Options(max_tokens=np.int64(3), temperature=np.float32(0.5), seed=2**64 - 1).max_tokens == 3


@pytest.mark.parametrize(
    ("given", "cure"),
    [
        ({"prefix_cache_dir": "prefixes"}, "Give prefix_cache_size"),
        ({"prefix_cache_size": 1000}, "prefix_cache_dir, which is not given"),
        ({"prefix_cache_dir": "", "prefix_cache_size": 1000}, "Give a folder"),
        ({"prefix_cache_dir": "prefixes", "prefix_cache_size": 1000, "prefix_cache": False}, "no use"),
    ],
)
def test_the_disk_cache_needs_a_folder_a_size_and_the_prefix_cache(given, cure):
    with pytest.raises(InvalidRequest, match=cure):
        EngineSettings(**given)


def test_flags_become_keywords():
    assert load_arguments() == {}
    load = load_arguments("--prefix-cache-dir=prefixes", "--prefix-cache-size=2GiB", "--no-paged-cache")
    assert load == {"prefix_cache_dir": "prefixes", "prefix_cache_size": 2 << 30, "paged_cache": False}
    assert EngineSettings(**load).prefix_cache


def test_a_variable_stands_for_its_flag_and_the_flag_wins():
    variables = {"SPECDEC_MEMORY_LIMIT": "4GB", "SPECDEC_PAGED_CACHE": "0", "SPECDEC_THREADS": ""}
    assert load_arguments(**variables) == {"memory_limit": 4 * 10**9, "paged_cache": False}
    assert load_arguments("--paged-cache", **variables)["paged_cache"] is True


def test_the_servers_fields_become_options():
    body = Body.parse({"prompt_cache_key": "k", "chat_template_kwargs": {"a": 1}, "top_k": -1, "top_p": 1})
    given = {name: value for name, value in body.options().items() if value is not None}
    assert given == {"cache_key": "k", "template_args": {"a": 1}, "top_k": 0, "top_p": 1}
