"""How good an answer is beside its reference, from 0 to 1. Each scorer is a plain function of the two texts."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from fractions import Fraction
from statistics import fmean
from typing import Any

_NUMBER = r"(?:(?<![\d)a-zA-Z])-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d{1,99}|(?=\.\d)(?<![\w.]))(?:\.\d{1,99}|/[1-9]\d*)?"
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese, Chinese and the like
_CALL = re.compile(r"<[^<>\s]*(?:tool|function).?call|\[TOOL_CALLS\]|to=functions\.|<function=")
_DECODER = json.JSONDecoder(parse_float=lambda text: int(number) if (number := float(text)).is_integer() else number)


def exact(answer: str, reference: str) -> float:
    return float(answer.strip() == reference.strip())


def same_json(answer: str, reference: str) -> float:
    """Spacing and the order of keys do not count."""
    wanted = json_in(reference)
    return exact(answer, reference) if wanted is None else float(spelled(json_in(answer)) == spelled(wanted))


def tool_calls(answer: str, reference: str) -> float:
    """The same calls, by name and arguments, in any order. No call is right where the reference has none."""
    return float(sorted(map(spelled, calls_in(answer))) == sorted(map(spelled, calls_in(reference))))


def number(answer: str, reference: str) -> float:
    wanted = _final_number(reference)
    return exact(answer, reference) if wanted is None else float(_final_number(answer) == wanted)


def f1(answer: str, reference: str) -> float:
    """The share of their words that the two have in common."""
    given, wanted = _words(answer), _words(reference)
    return 2 * (given & wanted).total() / (given + wanted).total() if wanted else exact(answer, reference)


SCORERS: dict[str, Callable[[str, str], float]] = {
    "exact": exact,
    "json": same_json,
    "tool_calls": tool_calls,
    "number": number,
    "f1": f1,
}


def choose_scorer(references: Sequence[str], labels: Sequence[str] | None) -> str:
    def share(test: Callable[[str], Any]) -> float:
        return fmean(bool(test(reference)) for reference in references)

    if share(calls_in) >= 0.25:  # Such data also teaches when not to call.
        return "tool_calls"
    if share(lambda text: json_in(text) is not None) >= 0.8:
        return "json"
    if labels and share(labels.__contains__) >= 0.5:
        return "exact"
    # The digits that end a date, a time or a code are no number of their own.
    ending = rf"(?:\A|[\s={{*(:${_UNSPACED}])(?<!\d:){_NUMBER}(?<=\d)\W{{0,4}}\Z"
    if share(lambda text: re.search(ending, text.replace("−", "-")) and not text.startswith("SELECT ")) >= 0.8:
        return "number"
    return "exact" if share(lambda text: re.fullmatch(r"[!-~]+", text)) >= 0.8 else "f1"


def json_in(text: str) -> Any:
    """The object or list that is all of the text, in a code fence or not. Otherwise None."""
    with suppress(ValueError, RecursionError):
        value = _DECODER.decode(re.sub(r"\A```(?:json)?|```\Z", "", text.strip()))
        return value if isinstance(value, dict | list) else None
    return None


def spelled(value: Any) -> str:
    """For comparing: to Python, true is 1."""
    return json.dumps(value, sort_keys=True)


def calls_in(text: str) -> list[tuple[str, Any]]:
    """Names and arguments, from JSON or tags. Calls in a template's own notation count as one, by their text."""
    calls: list[tuple[str, Any]] = [
        (name, dict(re.findall(r"<parameter=([^>]+)>\s*(.*?)\s*</parameter>", body, re.DOTALL)) or json_in(body))
        for name, body in re.findall(r"<function=([^>]+)>(.*?)</function>", text, re.DOTALL)
    ]
    end = 0
    for start in [] if calls else re.finditer(r'\{\s*"', text):
        if start.start() >= end:
            with suppress(ValueError, RecursionError):
                call, end = _DECODER.raw_decode(text, start.start())
                arguments = call.get("arguments", call.get("parameters"))
                if "name" in call and arguments is not None:
                    calls.append((call["name"], json_in(arguments) if isinstance(arguments, str) else arguments))
    if not calls and (marker := _CALL.search(text)):
        return [("", " ".join(text[marker.start() :].split()))]
    return calls


def _final_number(text: str) -> Fraction | None:
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text.replace("−", "-"))
    marked = re.findall(r"\\boxed\{([^}]*)|####(.*)\s*\Z", text)
    found = re.findall(_NUMBER, "".join(marked[-1]) if marked else text)
    return Fraction(re.sub("[,$]", "", found[-1][:200])) if found else None


def _words(text: str) -> Counter[str]:
    """In a script without spaces, each character is one."""
    text = unicodedata.normalize("NFKC", text).casefold()
    plain = "".join(" " if unicodedata.category(character)[0] == "P" else character for character in text)
    return Counter(re.findall(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+", plain))
