"""The spellings that CF and UDUNITS allow for one unit. No number is ever converted."""

import re

_SPELLINGS = {
    "degrees_north": "degree_north degrees_N degree_N degreesN degreeN",
    "degrees_east": "degree_east degrees_E degree_E degreesE degreeE",
    "degrees": "degree",
    "K": "kelvin Kelvin degK deg_K degree_K degrees_K",
    "degC": "celsius Celsius deg_C degree_C degrees_C degree_Celsius degrees_Celsius",
    "m": "meter meters metre metres",
    "km": "kilometer kilometers kilometre kilometres",
    "Pa": "pascal pascals",
    "hPa": "hectopascal hectopascals mbar millibar millibars",
    "%": "percent",
}
_USUAL = {other: usual for usual, others in _SPELLINGS.items() for other in others.split()}
_POWER_SIGN = re.compile(r"(?<=[A-Za-z])(?:\*\*|\^)(?=-?\d)")
_DIVISOR = re.compile(r"/ ?([A-Za-z]+)(\d*)(?![^ /])")


def usual_units(units: str) -> str:
    """Both `m s**-1` and `meters/s` become `m s-1`. What is not known stays as it is."""
    units = _POWER_SIGN.sub("", units)
    units = _DIVISOR.sub(lambda found: f" {found[1]}-{found[2] or 1}", units)
    return " ".join(_USUAL.get(word, word) for word in units.split())
