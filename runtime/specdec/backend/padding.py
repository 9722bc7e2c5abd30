"""How passes are padded, so that a token's scores do not depend on the width of its pass."""

from collections.abc import Sequence
from dataclasses import dataclass

SMALLEST_BLOCK = 16


@dataclass(frozen=True)
class Padding:
    """A rule that keeps a model to widths whose kernels round alike."""

    least: int = 1
    multiple: int = 1
    fixed: bool = False
    """Every pass is exactly `least` wide."""
    alone: bool = False
    """Neighbours in a pass change the rounding, so sequences take turns."""
    ladder: tuple[int, ...] = ()
    """For a paged graph, which pads a whole pass and no row: the only widths that it may have."""

    def __call__(self, width: int) -> int:
        # Attention cuts a wide pass into blocks. If a lone row rounds differently, none may be left over.
        multiple = max(self.multiple, 2) if self.least > 1 and width > SMALLEST_BLOCK else self.multiple
        return -(-max(width, self.least) // multiple) * multiple

    def widest(self, limit: int) -> int:
        return self.least if self.fixed else limit - limit % max(self.multiple, self.least)

    def table(self, limit: int, buckets: Sequence[int]) -> list[int]:
        """The padded width of each width up to the limit: the next bucket that obeys the rule, if any."""
        widest = self.widest(limit)
        usable = [bucket for bucket in buckets if self(bucket) == bucket <= widest]
        return [next((b for b in usable if b >= width), self(width)) for width in range(widest + 1)]

    def __str__(self) -> str:
        if self.ladder:
            return f"passes of {' or '.join(map(str, self.ladder))} tokens"
        if self.fixed:
            return f"every pass {self.least} wide"
        rule = f"widths of {self.least} or more" if self.least > 1 else "any width"
        rule = f"multiples of {self.multiple}" if self.multiple > 1 else rule
        return f"{rule}, one sequence a pass" if self.alone else rule
