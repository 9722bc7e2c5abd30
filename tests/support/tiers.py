"""Gives each test the marker of one tier: `quick`, `slow` or `long`."""

import pytest

from skips import matches

QUICK = (
    "tests/backend/test_loading.py",
    "tests/backend/test_weights.py",
    "tests/bundle/*",
    "tests/chat/test_chat.py",
    "tests/chat/test_messages.py",
    "tests/chat/test_parsers.py",
    "tests/cli/test_generate.py",
    "tests/core/test_disk.py",
    "tests/core/test_memory.py",
    "tests/core/test_prefixes.py",
    "tests/core/test_round.py",
    "tests/core/test_scheduler.py",
    "tests/core/test_trees.py",
    "tests/engine/test_concurrency.py",
    "tests/engine/test_pins.py",
    "tests/engine/test_requests.py",
    "tests/export/plan/*",
    "tests/export/quantize/*",
    "tests/export/trace/test_recognition.py",
    "tests/grammar/*",
    "tests/kernel/test_operators.py",
    "tests/sampling/*",
    "tests/server/test_anthropic.py",
    "tests/server/test_openai.py",
    "tests/server/test_responses.py",
    "tests/shipping/test_format_1.py",
    "tests/shipping/test_interface.py",
    "tests/speculation/test_drafters.py",
    "tests/speculation/test_planner.py",
    "tests/test_installing.py",
    "tests/test_options.py",
    "tests/tokenizer/*",
    "tests/vision/test_decoding.py",
    "tests/vision/test_protocols.py",
)
"""Something of each layer, in about two minutes on two cores. These need no network and no system package."""


def tier_of(item):
    marks = {mark.name for mark in item.iter_markers()}
    if marks & {"long", "clients"}:
        return "long"
    path = item.nodeid.partition("::")[0]
    is_quick = any(matches(pattern, path) for pattern in QUICK) and not marks & {"hub", "install", "gpu"}
    return "quick" if is_quick else "slow"


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(tier_of(item))
