from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["ok", "note", "warning", "failure"]


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    summary: str
    data: dict[str, Any] = field(default_factory=dict)
    """The figures behind the summary, as JSON can hold them."""
