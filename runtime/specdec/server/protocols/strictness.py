"""Which tools of a request can be strict. Responses makes a tool so wherever its schema allows."""

from collections.abc import Awaitable, Callable

MAX_TRIALS = 16
"""Each trial compiles a grammar. This many find one unfit tool among 128."""


async def largest_strict_set(names: list[str], can_hold: Callable[[set[str]], Awaitable[bool]]) -> set[str]:
    """Those of `names` that a grammar holds together. A group that it cannot hold is tried in halves."""
    strict: set[str] = set()
    groups = [names] if names else []
    for _ in range(MAX_TRIALS):
        if not groups:
            break
        group = groups.pop()
        if await can_hold(strict.union(group)):
            strict.update(group)
        elif group is names and not await can_hold(set()):  # the fault lies elsewhere in the request
            break
        elif half := len(group) // 2:
            groups += [group[half:], group[:half]]
    return strict
