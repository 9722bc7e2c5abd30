"""The levels of reasoning that a request may ask for."""

REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def by_nearness(effort: str) -> list[str]:
    """The levels that may stand in for `effort`, the nearest first. Of two that are as near, the higher."""
    place = REASONING_EFFORTS.index(effort)
    levels = [level for level in reversed(REASONING_EFFORTS) if level != "none" or effort == "none"]
    return sorted(levels, key=lambda level: abs(REASONING_EFFORTS.index(level) - place))
