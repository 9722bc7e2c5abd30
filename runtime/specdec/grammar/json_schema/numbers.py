"""Bounds and listed numbers that survive llguidance, which reads every number as a double.

Its reading of a decimal is exact only up to 15 digits, and it lets an exclusive bound through where that is
the end of a range nearer to zero, as the 0 of (0, 0.5].
"""

import math
from decimal import ROUND_CEILING, ROUND_DOWN, ROUND_FLOOR, Context, Decimal
from typing import Any

from specdec.grammar.json_schema.document import BOUNDS

LARGEST_BOUND = 10**18
SMALLEST_BOUND = Decimal("1e-22")

_DIGITS = 15
_UP, _DOWN = Context(_DIGITS, ROUND_CEILING), Context(_DIGITS, ROUND_FLOOR)
_MAX_LISTED_RANGE = 1024


def decimal(number: int | float) -> Decimal:
    """The number that the schema's author wrote."""
    return Decimal(repr(number) if isinstance(number, float) else number)


def spelling(number: int | float) -> str:
    """As a grammar writes it: with no exponent, and a whole number with no point."""
    value = decimal(number)
    return str(int(value)) if value == int(value) else f"{value:f}"


def bound(keyword: str, number: int | float) -> dict[str, Any]:
    """A schema that no number beyond the bound meets. It may stop a little short of it."""
    is_upper, is_exclusive = keyword.endswith("aximum"), keyword.startswith("exclusive")
    sign = -1 if is_upper else 1  # an upper bound is a lower one, mirrored
    least, is_exclusive = _lower_bound(decimal(number * sign), is_exclusive)
    name = "maximum" if is_upper else "minimum"
    held = {f"exclusive{name.title()}" if is_exclusive else name: _plain(least) * sign}
    # Up to 0.25, llguidance has no way to write 0.2.
    places = range(1, -int(least.as_tuple().exponent)) if least < 0 else ()
    shorter = {least.quantize(Decimal(10) ** -place, ROUND_DOWN, _UP) for place in places}
    listed = [float(value) * sign for value in sorted(shorter) if value > least and value != int(value)]
    return {"anyOf": [held, {"enum": listed}]} if listed else held


def _lower_bound(least: Decimal, is_exclusive: bool) -> tuple[Decimal, bool]:
    if least < -LARGEST_BOUND:
        return Decimal(-LARGEST_BOUND), False
    if least > LARGEST_BOUND:
        return least, is_exclusive  # llguidance refuses it
    if not -(10 ** (_DIGITS - 1)) < least < 10 ** (_DIGITS - 1):
        whole = math.floor(least) + 1 if is_exclusive else math.ceil(least)
        double = float(whole)
        while int(double) < whole or decimal(double) < whole:  # llguidance uses either reading
            double = math.nextafter(double, math.inf)
        return Decimal(int(double)), False
    rounded = _rounded(least, _UP)
    if rounded != least or not is_exclusive:
        return rounded, False
    return (least, True) if least < 0 else (_rounded(_UP.next_plus(least), _UP), False)


def _rounded(value: Decimal, context: Context) -> Decimal:
    value = context.plus(value)
    if int(value.as_tuple().exponent) < SMALLEST_BOUND.adjusted():
        value = context.quantize(value, SMALLEST_BOUND)
    return context.normalize(value)


def is_long(value: Any) -> bool:
    """Whether it is a number that llguidance would write as another, or holds one."""
    if isinstance(value, dict | list):
        return any(map(is_long, value.values() if isinstance(value, dict) else value))
    if type(value) not in (int, float) or value - value != 0:  # llguidance refuses NaN and infinity
        return False
    exact = decimal(value)
    if exact != int(exact):
        places = -int(exact.as_tuple().exponent)
        digits = int(f"{exact:f}".replace(".", ""))
        return float(digits) / float(f"1e{places}") != float(value)  # this is how llguidance reads it
    if abs(int(exact)) > 10**22 or int(float(exact)) != exact:
        return True
    return decimal(float(exact)) != exact and not (isinstance(value, int) and abs(value) < 2**63)


def around(number: int | float) -> dict[str, Any]:
    """A narrow range that holds a long number."""
    exact = decimal(number)
    if exact != int(exact):
        low, high = _rounded(exact, _DOWN), _rounded(exact, _UP)
        return {"type": "number", "minimum": _plain(low), "maximum": _plain(high)}
    if abs(int(exact)) >= 9 * LARGEST_BOUND:  # near 2**63, where llguidance's ranges end
        side, sign = ("minimum", 1) if exact > 0 else ("maximum", -1)
        return {"type": "integer", side: sign * LARGEST_BOUND // 10}
    double = float(exact)
    ends = (int(math.nextafter(double, side)) for side in (-math.inf, math.inf))
    return {"type": "integer", "minimum": next(ends), "maximum": next(ends)}


def few_long_integers(node: dict[str, Any]) -> list[int] | None:
    """The integers of a range that is too narrow and too far from zero to be told by doubles."""
    if node.get("type") != ["integer"] or not node.keys() <= {"type", *BOUNDS}:
        return None
    ends = {keyword: end for keyword, end in node.items() if isinstance(end, int) and abs(end) > 2**53}
    lows = [ends[keyword] + (keyword != "minimum") for keyword in ends if keyword.endswith("inimum")]
    highs = [ends[keyword] - (keyword != "maximum") for keyword in ends if keyword.endswith("aximum")]
    if len(ends) < len(node) - 1 or not (lows and highs) or min(highs) - max(lows) >= _MAX_LISTED_RANGE:
        return None
    return list(range(max(lows), min(highs) + 1))


def _plain(value: Decimal) -> int | float:
    return int(value) if value == int(value) else float(value)
