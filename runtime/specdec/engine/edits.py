"""What each caller's last fill-in-the-middle request says about its next answer.

Someone who types what was suggested gets the rest of that suggestion again. Someone who has deleted text
often writes much of it again. Either text serves as the request's prediction, so it can only save time.
"""

import threading
from collections import OrderedDict
from dataclasses import dataclass

MAX_CALLERS = 256
MAX_CHARACTERS = 1 << 16
"""Of the text that is kept on each side of the cursor."""
_ANCHOR = 64
"""So many characters of the new text find its place in the old. Editors send a window that moves."""


@dataclass
class Edit:
    """One request, and its answer once that has come."""

    prefix: str
    suffix: str
    old_text: str = ""
    """What once stood at the cursor."""
    answer: str = ""

    def follow(self, last: "Edit") -> str:
        """Take over the old text of the caller's `last` request, and return the likeliest answer."""
        old_file = last.prefix + last.old_text + last.suffix
        self.old_text = _between(old_file, self.prefix, self.suffix, len(last.prefix))
        suggested = _between(last.prefix + last.answer, self.prefix, "", len(last.prefix))
        return suggested or self.old_text


class Edits:
    """Safe to share between threads."""

    def __init__(self) -> None:
        self._last: OrderedDict[bytes, Edit] = OrderedDict()
        self._lock = threading.Lock()

    def record(self, caller: bytes, prefix: str, suffix: str) -> tuple[Edit, str]:
        """Note a request. Returns its record, which is to get the answer, and its prediction."""
        edit = Edit(prefix[-MAX_CHARACTERS:], suffix[:MAX_CHARACTERS])
        with self._lock:
            last = self._last.pop(caller, None)
            self._last[caller] = edit
            if len(self._last) > MAX_CALLERS:
                self._last.popitem(last=False)
        return edit, edit.follow(last) if last else ""


def _between(text: str, prefix: str, suffix: str, near: int) -> str:
    """What `text` has between the end of `prefix` and the start of `suffix`. Empty if it lacks either.

    Of several places, the one that is closest to `near` counts.
    """
    before, after = prefix[-_ANCHOR:], suffix[:_ANCHOR]
    places = (text.rfind(before, 0, near), text.find(before, max(0, near - len(before))))
    starts = [place + len(before) for place in places if place >= 0] if before else [0]
    if not starts:
        return ""
    start = min(starts, key=lambda place: abs(place - near))
    end = text.find(after, start) if after else len(text)
    return text[start:end][:MAX_CHARACTERS] if end >= 0 else ""
