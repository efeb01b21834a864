"""The meaning of the names in a table's header."""

import re
from collections.abc import Iterable, Sequence
from enum import Enum, auto

import numpy as np

from spyrit_deepem.io.arrays import Array

#: Numbers without a unit are wavelengths in nm within this range: ultraviolet to thermal infrared.
WAVELENGTH_RANGE = (100, 20_000)
_NANOMETERS_PER_UNIT = {"nm": 1, "um": 1000, "µm": 1000, "μm": 1000}
_WAVELENGTH = re.compile(r"(\d+(?:[.,]\d+)?)[\s_]*(nm|um|µm|μm)(?![a-z])")
_MICROMETERS = re.compile(r"(?<![a-z])(um|µm|μm|microns?)(?![a-z])")
_BRACKETED_UNIT = re.compile(r"\([^)]*[a-zµμ][^)]*\)|\[[^\]]*\]")


class Role(Enum):
    """What a column contains."""

    POSITIVE = auto()
    NEGATIVE = auto()
    RED = auto()
    GREEN = auto()
    BLUE = auto()
    WAVELENGTH = auto()
    PATTERN_INDEX = auto()
    TIME = auto()
    STATISTIC = auto()
    UNKNOWN = auto()


#: The roles of the columns that label the rows.
AXIS_ROLES = (Role.TIME, Role.PATTERN_INDEX, Role.WAVELENGTH)
#: The first expression that matches a normalised name determines its role.
_ROLE_EXPRESSIONS = {
    Role.STATISTIC: r".*\b(std|stdev|sd|sem|min|max|var|variance|err|error)\b.*",
    Role.POSITIVE: r".*(\b(h?pos(itive)?|plus)(\b|\d)|\+).*|on",
    Role.NEGATIVE: r".*(\b(h?neg(ative)?|minus)(\b|\d)|[-−]\)?$).*|off",
    Role.RED: r".*\bred\b.*|r",
    Role.GREEN: r".*\bgreen\b.*|g",
    Role.BLUE: r".*\bblue\b.*|b",
    Role.WAVELENGTH: r"(wavelengths?|lambda|λ|wl)( [nuµμ]m)?|nm",
    Role.PATTERN_INDEX: r"((pattern|mask) ?)(index|idx|id|number|no|nr)?|index|idx|(\w+ )?row",
    Role.TIME: r"(\w+ )?(time|timestamp|date|datetime)( [a-zµμ]+)?|frame|repeat|unnamed: \d+",
}


def classify_column(name: str) -> Role:
    """Determine the role of a column from its name, ignoring case and a bracketed unit."""
    unitless_name = _BRACKETED_UNIT.sub("", name.lower())
    words = unitless_name.replace("_", " ").split()
    normalized_name = " ".join(words)
    for role, expression in _ROLE_EXPRESSIONS.items():
        if re.fullmatch(expression, normalized_name):
            return role
    return Role.UNKNOWN


def parse_wavelength(name: str) -> float | None:
    """Parse a name such as ``500 nm``, ``I(0.5 µm)`` or ``500`` to nm; None for any other name."""
    match = _WAVELENGTH.search(name.lower())
    if match is not None:
        digits = match[1].replace(",", ".")
        return float(digits) * _NANOMETERS_PER_UNIT[match[2]]
    if not re.fullmatch(r"\d+([.,]\d+)?", name):
        return None
    number = float(name.replace(",", "."))
    return number if WAVELENGTH_RANGE[0] <= number <= WAVELENGTH_RANGE[1] else None


def parse_wavelengths(names: Iterable[str]) -> Array | None:
    """Parse names to nm; None unless all of them are wavelengths."""
    wavelengths = [parse_wavelength(name) for name in names]
    return None if None in wavelengths else np.array(wavelengths)


def rank_header(cells: Sequence[str]) -> tuple[int, int]:
    """Count the known names and the distinct words, which a title or a row of units lacks."""
    words = {cell for cell in cells if re.search(r"\w", cell)}
    known_words = [w for w in words if classify_column(w) != Role.UNKNOWN or parse_wavelength(w)]
    return len(known_words), len(words)


def parse_nanometers_per_unit(name: str) -> int:
    """Return the size in nm of the unit of a column such as ``Wavelength (µm)``; by default, 1."""
    return _NANOMETERS_PER_UNIT["um"] if _MICROMETERS.search(name.lower()) else 1
