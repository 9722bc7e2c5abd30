"""An incremental index of a text's substrings: the suffix automaton of Blumer et al. (1985)."""

from typing import NamedTuple


class Match(NamedTuple):
    """An n-gram found in the index: its state in the automaton, and its length in tokens."""

    state: int
    length: int


class SuffixIndex:
    """Finds the longest n-gram at the end of a text that occurred before, and a token that followed it.

    A state stands for the substrings that end at the same places. Appending takes amortised O(1).
    """

    def __init__(self) -> None:
        self.size = 0
        self._next: list[dict[int, int]] = [{}]  # the tokens that have followed a state, and where they lead
        self._shorter = [-1]  # the state of the longest suffix that ends at more places
        self._length = [0]  # the length of the state's longest substring
        self._latest = [-1]  # the token that last followed the state when it was the longest match
        self._whole = 0

    def append(self, token: int) -> None:
        follow = self._next
        shorter = self._shorter
        length = self._length
        latest = self._latest
        self.size += 1
        state = self._whole
        self._whole = self._add({}, 0, self.size, -1)
        while state >= 0 and token not in follow[state]:
            follow[state][token] = self._whole
            latest[state] = token
            state = shorter[state]
        if state < 0:
            return
        latest[state] = token
        known = follow[state][token]
        if length[known] > length[state] + 1:
            # Only the shorter substrings of `known` also end here, so they get a state of their own.
            split = self._add(dict(follow[known]), shorter[known], length[state] + 1, latest[known])
            while state >= 0 and follow[state].get(token) == known:
                follow[state][token] = split
                state = shorter[state]
            shorter[known] = split
            known = split
        shorter[self._whole] = known

    def longest_repeat(self) -> Match:
        """The longest suffix of the text that occurs earlier too."""
        return self._with_sequel(self._whole, self.size)

    def extended(self, match: Match, token: int) -> Match:
        """Return the longest match if `token` came next. The index is unchanged, so drafts need no undo."""
        state, length = match
        while token not in self._next[state]:
            if state == 0:
                return Match(0, 0)
            state = self._shorter[state]
            length = self._length[state]
        return self._with_sequel(self._next[state][token], length + 1)

    def sequel(self, match: Match) -> tuple[int, bool]:
        """A token that has followed the match, and whether no other has."""
        return self._latest[match.state], len(self._next[match.state]) == 1

    def _with_sequel(self, state: int, length: int) -> Match:
        # No token follows the end of the text, so a match there falls back to a shorter suffix.
        if state == self._whole and state > 0:
            state = self._shorter[state]
            length = min(length, self._length[state])
        return Match(state, length)

    def _add(self, follow: dict[int, int], shorter: int, length: int, latest: int) -> int:
        self._next.append(follow)
        self._shorter.append(shorter)
        self._length.append(length)
        self._latest.append(latest)
        return len(self._next) - 1
