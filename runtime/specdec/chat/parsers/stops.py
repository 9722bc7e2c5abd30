"""Stop strings in text that comes in pieces."""

import bisect
from collections.abc import Iterable


class StopFilter:
    """Passes text on up to the first stop string to be completed, however the text is cut into pieces."""

    def __init__(self, stop: Iterable[str] = ()) -> None:
        self._stop = sorted(stop)
        self._initials = frozenset(text[0] for text in self._stop)
        self._held = ""
        self.found: str | None = None
        """The stop string that ended the text."""

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def push(self, piece: str) -> str:
        if self.stopped:
            return ""
        if not self._held and self._initials.isdisjoint(piece):
            return piece
        text = self._held + piece
        matches = [(start + len(stop), start) for stop in self._stop if (start := text.find(stop)) >= 0]
        if matches:
            end, start = min(matches)
            self.found, self._held = text[start:end], ""
            return text[:start]
        cut = next((start for start in range(len(text)) if self._begins_a_stop(text, start)), len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, text: str, start: int) -> bool:
        if text[start] not in self._initials:
            return False
        tail = text[start:]
        index = bisect.bisect_left(self._stop, tail)  # the strings that begin with `tail` sort right after it
        return index < len(self._stop) and self._stop[index].startswith(tail)
