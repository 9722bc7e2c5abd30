"""Measures what speculation gains over plain decoding, and suspends it where that is a loss.

The planner prices each draft token and each step. But growing a tree takes the host some time for every
sequence, even if no node then gets a row. With many requests on a GPU, that alone can outweigh the gain.
"""

MEMORY = 0.95
"""The share of its weight that a round keeps with each later one."""
TRIAL_ROUNDS = 8
"""Speculation is judged on at least so many rounds, since the first ones after a pause catch up."""
SHORTEST_PAUSE = 32
LONGEST_PAUSE = 512
"""In rounds. A pause doubles each time that the trial after it is a loss too."""
LEAST_OVERHEAD = 0.03
"""Where planting the trees takes less than this share of the time, a pause could save next to nothing."""
SMALLER_BATCH = 0.75
"""A pause ends early once the batch has shrunk to this share of its size."""


class Gain:
    """Like the planner, it is told timings and reads no clock."""

    def __init__(self) -> None:
        self.host_seconds = 0.0
        """The host's work on one sequence in a round of plain decoding."""
        self._earned = 0.0  # seconds that the recent tokens would have taken without speculation
        self._spent = 0.0  # seconds that they really took
        self._overhead = 0.0  # of those, the seconds that went into planting trees
        self._rounds = 0  # since the last pause
        self._pause = SHORTEST_PAUSE
        self._pause_left = 0
        self._paused_sequences = 0

    @property
    def speed_up(self) -> float:
        """Never below 1, since plain decoding is always at hand."""
        return max(1.0, self._earned / self._spent) if self._spent else 1.0

    def is_paused(self, num_sequences: int) -> bool:
        """True if the coming round should plant no tree. Call it once a round."""
        if self._pause_left and num_sequences <= SMALLER_BATCH * self._paused_sequences:
            self._pause_left = 0
            self._pause = SHORTEST_PAUSE
        if not self._pause_left:
            return False
        self._pause_left -= 1
        return True

    def observe_plain_host(self, seconds: float) -> None:
        """Record the host's time for one sequence, in a round that had no draft."""
        sample = min(seconds, 2 * self.host_seconds) if self.host_seconds else seconds
        self.host_seconds += (sample - self.host_seconds) * (0.2 if self.host_seconds else 1.0)

    def observe(self, num_sequences: int, plain_seconds: float, seconds: float, overhead: float) -> None:
        """Record a round that planted trees, in `overhead` of its `seconds`.

        Plain decoding would have taken `plain_seconds` for its tokens.
        """
        self._earned = MEMORY * self._earned + plain_seconds
        self._spent = MEMORY * self._spent + seconds
        self._overhead = MEMORY * self._overhead + overhead
        self._rounds += 1
        if self._rounds < TRIAL_ROUNDS:
            return
        if self._earned >= self._spent or self._overhead < LEAST_OVERHEAD * self._spent:
            self._pause = SHORTEST_PAUSE
            return
        self._pause_left = self._pause
        self._pause = min(2 * self._pause, LONGEST_PAUSE)
        self._paused_sequences = num_sequences
        self._earned = self._spent = self._overhead = 0.0
        self._rounds = 0
