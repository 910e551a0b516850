"""What one cell means: a quantity, a category, or a missing value."""

import math
import re
import sys
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property, lru_cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

Label = str | int | float | bool

MISSING = frozenset(["NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "?"])
TRUTHS = {"false": False, "true": True}
# The units that a plain number could count in several ways. The others are "" and currencies.
DATE, DURATION, PERCENT = MEASURES = "date", "duration", "%"
DATE_ORDERS = ("dmy", "mdy", "ymd")

_PLAIN = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?|nan)", re.I)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([, '])\d{3}(\1\d{3})*(\.\d*)?")
_UNIT = re.compile(r"([-+]?)(?:([$€£¥₹]) ?(.+)|(.+?) ?([$€£¥₹%]))")
_DECORATED = re.compile(r"[-+(<>~$€£¥₹ ]*\d[\d., ']*(e[+-]?\d+)?[-)%$€£¥₹ ]*( \S{1,4})?", re.I)
_DATE_LIKE = re.compile(r"\d{1,4}([-/])\d\d?\1\d{2,4}([ T].*)?")
_WHOLE = re.compile(r"(-?(?:0|[1-9]\d*))\.0+")
_SWAP_MARKS = str.maketrans(",.", ".,")
_CLOCK = re.compile(
    r"(?:(?P<day>.{1,40}?),?[ T])??"
    r"(?P<sign>[-+]?)(?P<h>\d{1,9}):(?P<m>[0-5]\d)(?::(?P<s>[0-6]\d([.,]\d+)?))?"
    r" ?(?P<half>[AP]M)? ?(?:Z|UTC|(?P<east>[-+])(?P<zone_h>\d\d):?(?P<zone_m>\d\d)?)?",
    re.I,
)
_DAYS = re.compile(r"(-?\d+) days?")
# A date's separators become spaces. One of these formats holds in any order of day and month...
_SETTLED = ["%Y %m %d", "%Y %m", "%m %Y", "%Y %b %d", "%b %Y", "%B %Y"]
_SETTLED += [
    form.format(month, year)
    for form in ("%d {} {}", "{} %d {}")
    for month in ("%b", "%B")
    for year in ("%Y", "%y")
]
# ...and these in one of DATE_ORDERS each.
_ORDERED = (("%d %m %Y", "%d %m %y"), ("%m %d %Y", "%m %d %y"), ("%y %m %d",))
# Not versions such as 1.2.10, nor decimals, nor ranges such as 10-19.
_DATE_SHAPE = re.compile(
    r"\d{1,4}([-/])\d\d?\1\d{1,4}|\d{4}\.\d\d?\.\d\d?|\d\d?\. ?\d\d?\. ?\d{4}|\d\d\.\d\d\.\d\d"
    r"|(19|20)\d\d[-/]\d\d|\d\d?/(19|20)\d\d"
    r"|(\d{1,4}\.?[- /])?[a-z]{3,9}\.?[- /](\d\d?,? )?\d{2,4}",
    re.I,
)


class Quantity(NamedTuple):
    unit: str
    numbers: tuple[float, ...]  # in each of DATE_ORDERS; NaN if it is missing, or no date in that
    short_year: bool = False  # of two digits, taken to be from 1969 to 2068


@dataclass(frozen=True)
class Reading:
    """What the user has said about a table's text. None leaves it to be worked out."""

    header: bool | None = None
    delimiter: str | None = None
    encoding: str | None = None
    decimal: str | None = None  # once it is stated, the other mark may group thousands
    missing: tuple[str, ...] = ()  # in a column of text, these replace MISSING
    date_order: str | None = None

    def updated(self, told: "Reading | None") -> "Reading":
        said = {} if told is None else asdict(told)
        return replace(
            self, **{key: value for key, value in said.items() if value not in (None, ())}
        )

    @cached_property
    def missing_numbers(self) -> list[float]:
        """The marks that are numbers, such as -999, which count however they are written."""
        numbers = (_plain(text, self.decimal) for text in self.missing)
        return [number for number in numbers if number is not None]

    def quantity(self, value: Any) -> Quantity | None:
        """What a cell counts, or None if it is no number, truth, date or duration."""
        if not isinstance(value, str):
            return _typed(value)
        text = clean(value)
        if not text or text in MISSING or text in self.missing:
            return _same("", math.nan)
        if (truth := TRUTHS.get(text.lower())) is not None:
            return _same("", truth)
        return _amount(text.replace("\N{MINUS SIGN}", "-"), self.decimal) or _moment(text)

    def resembles_number(self, text: str) -> bool:
        """Whether a person would see a number, as in `1,5`, `3 kg` or `31/02/2021` too."""
        if (quantity := self.quantity(text)) is None:
            return bool(_DECORATED.fullmatch(text) or _DATE_LIKE.fullmatch(text))
        return not all(map(math.isnan, quantity.numbers)) and text.lower() not in TRUTHS


def decimal_readings(text: str) -> dict[str, float]:
    """What a text would count with each decimal mark that suits it."""
    return {mark: amount.numbers[0] for mark in ",." if (amount := _amount(text, mark))}


def clean(text: str) -> str:
    """Removes the differences that a reader cannot see."""
    text = text if text.isascii() else unicodedata.normalize("NFC", text).replace("\u200b", "")
    return (
        text.replace("\xa0", " ").replace("\u202f", " ").replace("\r\n", "\n").strip().strip("\0")
    )


def is_missing(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    if value is None or (pandas is not None and (value is pandas.NA or value is pandas.NaT)):
        return True
    return isinstance(value, float | Decimal | np.generic) and bool(value != value)


def label(value: Any) -> Label:
    """A value as a model stores it. Dates, intervals and the like are kept as they are written."""
    if isinstance(value, np.generic) and value.dtype.kind in "Mm":
        value = value.astype(f"{value.dtype.kind}8[us]")  # which Python's own types hold
    value = value.item() if isinstance(value, np.generic) else value
    return value if type(value) in (str, int, float, bool) else str(value)


def category_key(value: Any) -> str:
    """Equal for the ways to write one category: `3`, `"3"` and `3.0`, or `True` and `" TRUE"`."""
    text = clean(str(label(value)))
    if text.lower() in TRUTHS:
        return text.lower()
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text


def _same(unit: str, number: float) -> Quantity:
    return Quantity(unit, (number,) * len(DATE_ORDERS))


def _typed(value: Any) -> Quantity | None:
    if is_missing(value):
        return _same("", math.nan)
    value = value.to_timestamp() if hasattr(value, "to_timestamp") else value  # a pandas Period
    if isinstance(value, np.datetime64 | np.timedelta64):
        return _moment(str(label(value)))
    if isinstance(value, Real | Decimal | np.bool_):
        return _same("", float(Decimal(value) if type(value) is int else value))  # huge is infinite
    if isinstance(value, datetime):
        return _same(DATE, (value if value.tzinfo else value.replace(tzinfo=UTC)).timestamp())
    if isinstance(value, timedelta):
        return _same(DURATION, value.total_seconds())
    return _moment(value.isoformat()) if isinstance(value, date | time) else None


def _plain(text: str, decimal: str | None, money: bool = False) -> float | None:
    text = text.translate(_SWAP_MARKS) if decimal == "," else text
    if grouped := _GROUPED.fullmatch(text):
        # A lone comma may be a decimal mark, and spaces may part the digits of a code.
        settled = grouped[3] or (grouped[1] != " " and (grouped[2] or grouped[1] == "'"))
        text = text.replace(grouped[1], "") if decimal or money or settled else text
    return float(text) if _PLAIN.fullmatch(text) else None


def _amount(text: str, decimal: str | None) -> Quantity | None:
    if (number := _plain(text, decimal)) is not None:
        return _same("", number)
    if not (parts := _UNIT.fullmatch(text)):
        return None
    sign, before, after, ahead, behind = parts.groups()
    number = _plain(sign + (after or ahead), decimal, money=before not in (None, "€"))
    return None if number is None else _same(before or behind, number)


def _moment(text: str) -> Quantity | None:
    """A date in seconds since 1970, or a duration or a time of day in seconds."""
    day, seconds = text, 0.0
    if clock := _CLOCK.fullmatch(text):
        day, hours = clock["day"], int(clock["h"])
        hours = hours % 12 + 12 * (clock["half"].upper() == "PM") if clock["half"] else hours
        seconds = 3600 * hours + 60 * int(clock["m"]) + float((clock["s"] or "0").replace(",", "."))
        seconds *= -1 if clock["sign"] == "-" else 1
        if clock["east"]:
            zone = 3600 * int(clock["zone_h"]) + 60 * int(clock["zone_m"] or 0)
            seconds -= zone if clock["east"] == "+" else -zone
    if day is None or (days := _DAYS.fullmatch(day)):
        return _same(DURATION, seconds + (86400 * int(days[1]) if day and days else 0))
    if not _DATE_SHAPE.fullmatch(day) or not (midnights := _midnights(day)):
        return None
    numbers = tuple(midnight + seconds for midnight in midnights)
    return Quantity(DATE, numbers, short_year=not re.search(r"\d{4}", day))


@lru_cache(maxsize=1 << 16)  # the rows of a table share their days
def _midnights(day: str) -> tuple[float, ...] | None:
    words = " ".join(re.findall(r"[^-/., ]+", day))

    def first(formats: Iterable[str]) -> float:
        for format in formats:
            with suppress(ValueError):
                return datetime.strptime(words, format).replace(tzinfo=UTC).timestamp()
        return math.nan

    if not math.isnan(settled := first(_SETTLED)):
        return _same(DATE, settled).numbers
    dmy, mdy, ymd = map(first, _ORDERED)
    midnights = (dmy, mdy, ymd if "-" in day else math.nan)
    return None if all(map(math.isnan, midnights)) else midnights
