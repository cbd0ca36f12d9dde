"""Bandwidths and times, as people write them."""

import math
import re
import unicodedata
from numbers import Real

_QUANTITY = re.compile(r"(?P<number>[\d.,_' ]*\d\.?(?:[eE][-+]?\d+)?)\s*-?\s*(?P<unit>\D*)")
_PREFIXES = {
    prefix: 1000**power
    for power, names in enumerate(
        [("",), ("k", "kilo"), ("m", "mega"), ("g", "giga"), ("t", "tera")]
    )
    for prefix in names
} | {f"{letter}i": 1024**power for power, letter in enumerate("kmgt", 1)}
_RATE = re.compile(
    rf"(?P<prefix>{'|'.join(_PREFIXES)})\s*(?P<base>bits?|bytes?|be?|ige?|)"
    r"\s*(?:ps|(?:/|per)\s*s(?:ec|econd)?)?",
    re.IGNORECASE | re.ASCII,
)
_TIME = re.compile(r"(?P<prefix>|m|milli|u|μ|micro|n|nano)\s*s(?:ecs?|econds?)?", re.IGNORECASE)
_FRACTIONS = {"": 1.0, "m": 1e-3, "milli": 1e-3, "n": 1e-9, "nano": 1e-9}  # the rest are 1e-6
_SLOWEST = 1e3  # bits a second; a lower number was meant in some other unit


def bits_a_second(value: float | str, name: str = "bandwidth") -> float:
    """From "1Gbit", "100 Mbps", "125 MB/s", "10GbE" and the like. A bare number is in bit/s."""
    expected = f"{name} must be a rate such as '1Gbit', '100 Mbps' or '125 MB/s', not {value!r}"
    number, unit = _split(value, expected)
    if not (match := _RATE.fullmatch(unit)):
        raise ValueError(expected)
    base = match["base"]
    # In capitals, "GBPS" could be either. "GB/s" and "GBps" are bytes.
    if base == "B" and unit.endswith("PS"):
        raise ValueError(f"{name} {value!r} could be bits or bytes; write 'Gbit/s' or 'GB/s'")
    is_bytes = base == "B" or base.lower().startswith("byte")
    rate: float = number * _PREFIXES[match["prefix"].lower()] * (8 if is_bytes else 1)
    if not _SLOWEST <= rate < math.inf:
        raise ValueError(f"{expected}; it must be at least 1 kbit/s, so give its unit")
    return rate


def seconds(value: float | str, name: str) -> float:
    """From "20ms", "50 µs", "0.2 s" and the like. Text needs its unit; a number is in seconds."""
    expected = f"{name} must be a time with its unit, such as '20ms' or '50us', not {value!r}"
    number, unit = _split(value, expected)
    if match := _TIME.fullmatch(unit):
        number *= _FRACTIONS.get(match["prefix"].lower(), 1e-6)
    elif unit or (number and isinstance(value, str)):
        raise ValueError(expected)
    if not 0 <= number < math.inf:
        raise ValueError(expected)
    return number


def format_rate(bits: float) -> str:
    for unit in ("bit/s", "kbit/s", "Mbit/s", "Gbit/s"):
        if bits < 999.5:
            return f"{bits:.3g} {unit}"
        bits /= 1000
    return f"{bits:,.1f} Tbit/s"


def format_seconds(count: float) -> str:
    if count >= 0.9995:
        return f"{count:.3g} s" if count < 999.5 else f"{count:,.0f} s"
    return f"{1e3 * count:.3g} ms" if count >= 1e-3 else f"{1e3 * count:.2f} ms"


def _split(value: float | str, expected: str) -> tuple[float, str]:
    """The number, and the text after it."""
    if isinstance(value, Real) and not isinstance(value, bool):
        return float(value), ""
    if not isinstance(value, str):
        raise TypeError(expected)
    if not (match := _QUANTITY.fullmatch(unicodedata.normalize("NFKC", value).strip())):
        raise ValueError(expected)
    digits = match["number"]
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", digits):
        raise ValueError(f"{expected}; its comma could mark thousands or decimals, so leave it out")
    if re.fullmatch(r"[1-9]\d{0,2}([,_' ]\d{3})+(\.\d+)?", digits):
        digits = re.sub(r"[,_' ]", "", digits)
    try:
        return float(digits.replace(",", ".")), match["unit"]
    except ValueError:
        raise ValueError(expected) from None
