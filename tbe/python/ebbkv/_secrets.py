"""Keeps the passwords and tokens of a URL, and of its storage_options, out of messages."""

import base64
import re
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

_HIDDEN = "***"
# Up to the last @, since a password may hold any character. In bucket/model@2 there is no user.
_USER = re.compile(r"(?<=://)(?:[^/@]*|[^/@]*:.*)(?=@)", re.DOTALL)
_QUERY = re.compile(r"(?<=[?#]).*", re.DOTALL)
# Options that say where a server is, which a message should show.
_PUBLIC = {"host", "region_name", "addressing_style", "protocol", "target_protocol"}
_SHORTEST_WORD = 4
_DEPTH = 6


def shown(url: str) -> str:
    """The URL without its user, password and query."""
    return _QUERY.sub(_HIDDEN, _USER.sub(_HIDDEN, url)) if "://" in url else url


def _in_url(url: str) -> Iterator[str]:
    for user in _USER.findall(url):
        plain = urllib.parse.unquote(user)
        yield from (user, user.partition(":")[2], base64.b64encode(plain.encode()).decode())
    for query in _QUERY.findall(_USER.sub("", url)):
        yield from (pair.partition("=")[2] or pair for pair in query.split("&"))


def _in_option(value: Any, depth: int = 0) -> Iterator[str]:
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        yield from _in_url(value) if re.match(r"\w+://", value) else [value]
    elif depth < _DEPTH and not callable(value):
        fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        parts = [part for key, part in fields.items() if key not in _PUBLIC]
        for part in [*parts, *(value if isinstance(value, list | tuple | set) else ())]:
            yield from _in_option(part, depth + 1)


class Secrets:
    """Every string among the options counts, since each backend has its own names for them."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        found = {*(_in_url(url) if "://" in url else ()), *_in_option(options)}
        found |= set(map(urllib.parse.unquote, found))
        found |= {urllib.parse.quote(each, safe="") for each in found}
        # A backend may repeat only a part, or escape what lies between the parts.
        words = {word for each in found for word in re.findall(r"[^\W_]+", each)}
        found |= {word for word in words if len(word) >= _SHORTEST_WORD}
        longest_first = sorted(filter(None, found), key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)", re.IGNORECASE)

    def describe(self, error: BaseException) -> str:
        """A backend's error. Its URLs may have gained a signature, so none keeps its query."""
        text = re.sub(r"\w+://\S+", lambda url: shown(url[0]), str(error))
        return f"{type(error).__name__}: {self._pattern.sub(_HIDDEN, text)}"
