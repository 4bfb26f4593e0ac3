"""A workbook's numbers and dates as their formats show them, in English and with a decimal point."""

import operator
import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction

TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^]]*\]|general|am/pm|a/p|e[-+]|y+|m+|d+|h+|s+|.', re.I | re.S)
CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)(-?\d+(?:\.\d+)?)\]")
COMPARISONS = {
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    **{"=": operator.eq, "<>": operator.ne},
}
DIGITS = ("0", "#", "?")
ROUNDING = Context(prec=1000, rounding=ROUND_HALF_UP)  # A sheet rounds 2.5 to 3, and Python to 2.
EPOCH = datetime(1899, 12, 30)
MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


def show_number(value: float, code: str) -> str:
    # A sheet keeps 15 digits, so that 0.1 + 0.2 is 0.3.
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
    tokens, sign = _section(number, code)
    number = abs(number).scaleb(2 * tokens.count("%"))
    places = [i for i, token in enumerate(tokens) if token in DIGITS]
    if not places:
        plain = f"{number:f}"
        return sign + "".join(plain if x.lower() in ("general", "@") else _literal(x) for x in tokens).strip()
    start, end = places[0] - (tokens[: places[0]][-1:] == ["."]), places[-1] + 1
    if "/" in tokens and (fraction := re.search(r"[0#?]/([1-9]\d*|[0#?]+)", "".join(tokens))):
        bar = tokens.index("/")
        end = bar + 1 + len(fraction[1])
        body = _fraction(number, fraction[1], has_whole=any(x not in DIGITS for x in tokens[start:bar]))
    else:
        while tokens[end : end + 1] == [","]:  # Each one stands for a thousand.
            number, end = number.scaleb(-3), end + 1
        body = _decimal(number, tokens[start:end])
    text = "".join([*map(_literal, tokens[:start]), body, *map(_literal, tokens[end:])]).strip()
    return sign + text if re.search("[1-9]", body) else text


def _sections(code: str) -> list[list[str]]:
    sections: list[list[str]] = [[]]
    for token in TOKEN.findall(code):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _section(number: Decimal, code: str) -> tuple[list[str], str]:
    """The part of the format that applies, and the minus sign if that part does not write its own."""
    sections, sign = _sections(code)[:3], "-" if number < 0 else ""
    if CONDITION.search(code):
        for tokens in sections:
            found = CONDITION.search("".join(tokens))
            if not found or COMPARISONS[found[1]](number, Decimal(found[2])):
                return tokens, "" if {"-", "\\-", "(", "\\("} & set(tokens[:3]) else sign
        return ["General"], sign
    sections = [x for x in sections if "@" not in x] or [["General"]]
    if number < 0 and len(sections) > 1:
        return sections[1], ""
    return sections[2 if number == 0 and len(sections) > 2 else 0], sign


def _literal(token: str) -> str:
    if token.startswith("[$"):  # It is a currency sign, and then a locale.
        return token[2:-1].partition("-")[0]
    if len(token) > 1 and token[0] in "[_*":  # These give a colour or padding.
        return ""
    return token[1:-1] if token[0] == '"' else token.removeprefix("\\")


def _decimal(number: Decimal, tokens: list[str]) -> str:
    mark = next((i for i, x in enumerate(tokens) if x.lower() in ("e+", "e-")), None)
    mantissa = tokens[:mark]
    point = mantissa.index(".") if "." in mantissa else len(mantissa)
    whole, decimals = mantissa[:point], [x for x in mantissa[point:] if x in DIGITS]
    unit, suffix = Decimal(1).scaleb(-len(decimals)), ""
    if mark is not None:
        step = max(1, sum(x in DIGITS for x in whole))
        power = number.adjusted() // step * step if number else 0
        if ROUNDING.quantize(number.scaleb(-power), unit) >= 10**step:
            power += step
        number, sign = number.scaleb(-power), "-" if power < 0 else tokens[mark][1].strip("-")
        suffix = f"{tokens[mark][0]}{sign}{abs(power):0{tokens[mark:].count('0')}}"
    left, _, right = f"{ROUNDING.quantize(number, unit):f}".partition(".")
    right = right.rstrip("0").ljust(decimals.count("0"), "0")
    return _whole(left.lstrip("0").zfill(whole.count("0")), whole) + (f".{right}" if right else "") + suffix


def _whole(digits: str, tokens: list[str]) -> str:
    """Digits fill the places from the right, around any text between them, as in 000-0000."""
    if "," in tokens and all(x in (*DIGITS, ",") for x in tokens):
        return re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", digits)
    text = ""
    for token in reversed(tokens):
        if token in DIGITS:
            digits, text = digits[:-1], digits[-1:] + text
        elif token != ",":
            text = _literal(token) + text
    return digits + text


def _fraction(number: Decimal, denominator: str, has_whole: bool) -> str:
    if denominator[0] in DIGITS:
        above, below = Fraction(number).limit_denominator(10 ** len(denominator) - 1).as_integer_ratio()
    else:
        above, below = int(ROUNDING.to_integral_value(number * int(denominator))), int(denominator)
    whole, above = divmod(above, below) if has_whole else (0, above)
    return f"{whole or ''} {above}/{below}".strip() if above else str(whole)


def show_date(value: date | time | timedelta, code: str) -> str:
    if isinstance(value, timedelta):
        moment = EPOCH + abs(value)
    elif isinstance(value, time):
        moment = datetime.combine(EPOCH, value)
    else:
        moment = value if isinstance(value, datetime) else datetime.combine(value, time())
    tokens = _sections(code)[0]
    lower = [token.lower() for token in tokens]
    if "0" not in tokens:  # Seconds are rounded, unless their fractions are shown.
        moment += timedelta(milliseconds=500)
    fields = [i for i, x in enumerate(lower) if re.fullmatch(r"[ymdhs]+|\[(h+|m+|s+)\]", x)]
    kinds = "".join(lower[i].lstrip("[")[0] for i in fields)
    hour = (moment.hour % 12 or 12) if {"am/pm", "a/p"} & set(lower) else moment.hour
    shown, fractions = [_literal(token) for token in tokens], iter(f"{moment.microsecond:06}")
    for order, i in enumerate(fields):
        kind, width = kinds[order], len(lower[i].strip("[]"))
        if lower[i][0] == "[":
            count = (moment - EPOCH) // timedelta(seconds={"h": 3600, "m": 60, "s": 1}[kind])
            shown[i] = f"{count:0{width}}"
        elif kind == "y":
            shown[i] = f"{moment.year:04}"[-2 if width < 3 else 0 :]
        elif kind in "md" and width > 2:
            name = MONTHS[moment.month - 1] if kind == "m" else WEEKDAYS[moment.weekday()]
            shown[i] = name[: {3: 3, 5: 1}.get(width)]
        else:
            is_minute = kinds[:order].endswith("h") or kinds[order + 1 :].startswith("s")
            month = moment.minute if is_minute else moment.month
            count = {"m": month, "d": moment.day, "h": hour, "s": moment.second}[kind]
            shown[i] = f"{count:0{width}}"
    for i, token in enumerate(lower):
        if token in ("am/pm", "a/p"):
            shown[i] = tokens[i].upper().split("/")[moment.hour >= 12]
        elif token == "0":
            shown[i] = next(fractions, "0")
    return "-" * (isinstance(value, timedelta) and value < timedelta()) + "".join(shown).strip()
