"""What the text of one cell means: a number, a category, or a missing value."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import cached_property

from treeattn.model.schema import Label

MISSING = frozenset(["NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "?"])

_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([, ']\d{3})+(\.\d*)?")
_DECORATED = re.compile(r"[-+(<>~$€£¥ ]*\d[\d., ']*(e[+-]?\d+)?[-)%$€£¥ ]*( \S{1,4})?", re.I)
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_MONTH = r"(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)\w*\.?"
_OTHER_DATE = re.compile(
    rf"(\d{{1,4}}([-/.])\d\d?\2|\d\d?\.?[- ]{_MONTH}[- ]|{_MONTH} \d\d?,? )"
    r"\d{1,4}([ T]\d\d?:.*)?",
    re.I,
)
_WHOLE = re.compile(r"(-?(?:0|[1-9]\d*))\.0+")
_SWAP_MARKS = str.maketrans(",.", ".,")


def clean(text: str) -> str:
    """Removes the differences that a reader cannot see."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").replace("\u202f", " ").strip()


@dataclass(frozen=True)
class Spelling:
    decimal: str | None = None  # once it is stated, the other mark may group thousands
    missing: tuple[str, ...] = ()  # the user's words; in a column of text they replace MISSING

    def is_missing(self, text: str) -> bool:
        return not text or text in (self.missing or MISSING)

    @cached_property
    def missing_numbers(self) -> list[float]:
        """The user's words that are numbers, such as -999, which count however they are written."""
        numbers = map(Spelling(self.decimal).number, self.missing)
        return [number for number in numbers if number is not None]

    def number(self, text: str) -> float | None:
        """The number in a clean cell: NaN if it is missing, and None if it is something else."""
        if text in MISSING or self.is_missing(text):
            return math.nan
        text = text.replace("\N{MINUS SIGN}", "-")
        if self.decimal == ",":
            text = text.translate(_SWAP_MARKS)
        if self.decimal and _GROUPED.fullmatch(text):
            text = re.sub("[, ']", "", text)
        try:
            number = _seconds(text) if _DATE.match(text) else float(text)
        except ValueError:
            return None
        return math.nan if self.missing and number in self.missing_numbers else number

    def resembles_number(self, text: str) -> bool:
        """Whether a person would see a number, as in `1,5`, `$12`, `3 kg` or `3/4/2021`."""
        number = self.number(text)
        if number is None:
            return bool(_DECORATED.fullmatch(text) or _OTHER_DATE.fullmatch(text))
        return not math.isnan(number)

    def advice(self, text: str) -> str:
        """How to get past a cell that is not a number."""
        fixes = [
            f"--decimal '{mark}' if it means {number:.15g}"
            for mark in ",."
            if (number := Spelling(mark).number(text)) is not None
        ]
        if fixes:
            return "pass " + ", or ".join(fixes)
        if _OTHER_DATE.fullmatch(text):
            return "write dates as year-month-day, such as 2021-03-04"
        if self.resembles_number(text):
            return "write it as a plain number"
        return f"correct it, or pass --missing {text!r}"


class Categories:
    """Numbers the labels of a column. `3` and `3.0` are one label, and so are `true` and `TRUE`."""

    def __init__(self, labels: Sequence[Label] = ()) -> None:
        self.labels = list(labels)
        texts = [clean(str(label)) for label in labels]
        self._codes = {_key(text): code for code, text in enumerate(texts)}
        self._codes |= {text: code for code, text in enumerate(texts)}

    def find(self, text: str) -> int | None:
        return self._codes.get(text, self._codes.get(_key(text)))

    def add(self, text: str) -> int:
        if (code := self.find(text)) is None:
            code = self._codes[_key(text)] = len(self.labels)
            self.labels.append(text)
        return code


def _seconds(text: str) -> float:
    """A date counts in seconds since 1970, as it does in a DataFrame."""
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()


def _key(text: str) -> str:
    if text.lower() in ("true", "false"):
        return text.lower()
    whole = _WHOLE.fullmatch(text)
    return whole[1] if whole else text
