"""Exceptions that end a command without a traceback, and helpers for their messages."""

from collections.abc import Iterable
from difflib import SequenceMatcher, get_close_matches
from importlib.util import find_spec

MIN_SUGGESTION_SIMILARITY = 0.75  # difflib's ratio; one wrong letter in four reaches it
MAX_LISTED_OPTIONS = 20


class InputError(ValueError):
    """Invalid user input. The command line prints the message without a traceback."""


class Stopped(KeyboardInterrupt):
    """Raised after a graceful shutdown on the signal with the number `signal`."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


def resolve_choice(name: str, options: Iterable[str], kind: str) -> str:
    """Return the element of `options` that equals `name`, ignoring case.

    Args:
        name: The user's value.
        options: The valid values.
        kind: What the value is, such as "method", for the error message.

    Raises:
        InputError: If none matches. It suggests a near match, or else lists the options.
    """
    by_lower_case = {option.lower(): option for option in options}
    if name.lower() in by_lower_case:
        return by_lower_case[name.lower()]
    if nearest := _find_near_match(name.lower(), by_lower_case):
        raise InputError(f"Unknown {kind} {name!r}. Did you mean {by_lower_case[nearest]!r}?")
    choices = format_truncated_list(by_lower_case.values(), MAX_LISTED_OPTIONS)
    raise InputError(f"Unknown {kind} {name!r}. Choose from: {choices}.")


def _find_near_match(name: str, options: Iterable[str]) -> str | None:
    """Return an option of which `name` is probably a misspelling or a truncation."""
    for option in get_close_matches(name, options):
        # A shared group, as in "optim.foo" and "optim.lr", is no evidence of a typo.
        group = option[: option.rfind(".") + 1]
        prefix_length = len(group) if name.startswith(group) else 0
        actual, expected = name[prefix_length:], option[prefix_length:]
        is_similar = SequenceMatcher(None, expected, actual).ratio() >= MIN_SUGGESTION_SIMILARITY
        is_transposition = sorted(actual) == sorted(expected)
        if is_similar or is_transposition or expected.startswith(actual):
            return option
    return None


def format_truncated_list(names: Iterable[object], limit: int = 5) -> str:
    """Join the first `limit` of `names` with commas, followed by the count of the rest."""
    words = [str(name) for name in names]
    rest = f" and {len(words) - limit} more" if len(words) > limit else ""
    return ", ".join(words[:limit]) + rest


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`."""
    return str(error).strip().partition("\n")[0]


def validate_format_version(stored: int, newest: int, path: object) -> None:
    """Raise `InputError` if `stored`, the format version of the file `path`, exceeds `newest`."""
    if stored > newest:
        raise InputError(f"{path} was written by a newer tta_methods. Upgrade to read it.")


def require_extra(module: str, extra: str, purpose: str) -> None:
    """Raise `InputError`, saying that `purpose` needs `extra`, unless `module` is installed."""
    if not find_spec(module):
        raise InputError(
            f'{purpose} needs the extra `{extra}`: pip install ".[{extra}]" in a checkout of tta_methods.'
        )
