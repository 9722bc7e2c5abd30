"""From which positions each slot of a hybrid can go on: by its own state, or by a copy of an earlier one."""

from specdec.backend.state import States


class Snapshots:
    """A state serves a range of positions: from the one that it has settled at, to the end of its history.

    Slots with the same prefix share a snapshot. When all are taken, the longest unused one goes.
    """

    def __init__(self, states: States, slots: int, count: int) -> None:
        self._states = states
        self.live = [range(0)] * slots
        """What each slot's own state serves."""
        self._kept: list[dict[int, range]] = [{} for _ in range(slots)]  # by the snapshot's place
        self._places = list(range(slots, slots + count))  # the longest unused first

    def resume_point(self, slot: int, length: int) -> int:
        if length in self.live[slot]:
            return length
        ranges = (self.live[slot], *self._kept[slot].values())
        return max(
            (min(served[-1], length) for served in ranges if served and served[0] <= length), default=0
        )

    def go_back(self, slot: int, start: int) -> None:
        """Make the slot's own state serve `start`, which is a resume point, and forget all after it."""
        kept = self._kept[slot]
        if not start:
            self._states.clear(slot)
            self.live[slot] = range(1)
        elif start not in self.live[slot]:
            place = next(place for place, served in kept.items() if start in served)
            self._states.copy(place, slot)
            self.live[slot] = kept[place]
            self._touch(place)
        self.live[slot], self._kept[slot] = _up_to(self.live[slot], start), _all_up_to(kept, start)

    def take(self, slot: int) -> None:
        live = self.live[slot]
        # A prompt that comes again is resumed before its last token, from the snapshot that it left.
        if not (live and self._places) or any(live[-1] - 1 in served for served in self._kept[slot].values()):
            return
        unused = (place for place in self._places if not any(place in kept for kept in self._kept))
        place = next(unused, self._places[0])
        for kept in self._kept:
            kept.pop(place, None)
        self._states.copy(slot, place)
        self._kept[slot][place] = live
        self._touch(place)

    def share(self, source: int, destination: int, length: int) -> None:
        live, kept = _up_to(self.live[source], length), _all_up_to(self._kept[source], length)
        if live:
            self._states.copy(source, destination)
        self.live[destination], self._kept[destination] = live, kept

    def release(self, slot: int) -> None:
        self.live[slot], self._kept[slot] = range(0), {}

    def _touch(self, place: int) -> None:
        self._places.remove(place)
        self._places.append(place)


def _up_to(served: range, length: int) -> range:
    return range(served.start, min(served.stop, length + 1))


def _all_up_to(kept: dict[int, range], length: int) -> dict[int, range]:
    return {place: _up_to(served, length) for place, served in kept.items() if 0 < length >= served.start}
