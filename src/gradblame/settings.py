"""What the user asked of the watch, from flags and from `[tool.gradblame]` in pyproject.toml."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from gradblame.codec import from_plain, to_plain
from gradblame.errors import GradblameError

SETTINGS_VARIABLE = "GRADBLAME_SETTINGS"
TESTIMONIES = "testimonies"
"""The key, in a report in the inbox, of what the rules have left for the parent to compare."""
INBOX_VARIABLE = "GRADBLAME_INBOX"
_OUR_TABLE = rb"""tool["']?\s*(\.\s*["']?gradblame|[\]=])"""
"""Fits each way to spell it in TOML, and not a mere dependency on gradblame."""
LARGEST_PROJECT_FILE = 10_000_000
"""Bytes. Far more than any `pyproject.toml` has."""
_KEYS = {"ignore": list, "own": list, "strict": bool, "deep": bool}


@dataclass(frozen=True)
class Settings:
    """What the user has asked of the watch."""

    deep_from: int | None = None
    """Audit every step from this one on."""
    ignore: tuple[str, ...] = ()
    own: tuple[str, ...] = ()
    """Installed packages that count as the user's code."""
    plugins: tuple[str, ...] = ()
    """Modules whose `attach()` a watched process calls once the watch is attached."""
    strict: bool = False

    def __post_init__(self) -> None:
        check_kinds(self.ignore)
        if self.deep_from is not None and self.deep_from < 1:
            raise GradblameError(f"steps count from 1, so an audit cannot start at step {self.deep_from}")

    def encode(self) -> str:
        return json.dumps(to_plain(self))

    @classmethod
    def decode(cls, text: str) -> "Settings":
        return from_plain(cls, json.loads(text))


def check_kinds(kinds: Iterable[str]) -> None:
    for kind in kinds:
        from gradblame.kinds import KINDS  # Late, so that the program does not wait for it to load.

        if kind not in KINDS:
            raise GradblameError(f"unknown kind {kind!r}. {_nearest(kind, KINDS)}")


def project_settings(folder: Path) -> Settings:
    """The settings of the nearest pyproject.toml at or above `folder`."""
    for parent in (folder, *folder.parents):
        path = parent / "pyproject.toml"
        if path.is_file():
            try:
                return _from_table(_read_table(path))
            except GradblameError as error:
                raise GradblameError(f"{path}: {error}") from None
    return Settings()


def _read_table(path: Path) -> object:
    try:
        if path.stat().st_size > LARGEST_PROJECT_FILE:
            raise GradblameError(f"the file is larger than {LARGEST_PROJECT_FILE // 10**6} MB")
        data = path.read_bytes()
    except OSError as error:
        raise GradblameError(f"cannot read it: {error.strerror}") from None
    # Most projects set nothing of ours, and need not wait for a library. UTF-16 pads ASCII with zeros.
    letters = data.replace(b"\0", b"")
    if b"gradblame" not in letters or not re.search(_OUR_TABLE, letters):
        return {}
    import tomllib

    from gradblame.charsets import encoding_of

    text = data.decode(encoding_of(data), "replace").removeprefix("\ufeff")
    try:
        tools = tomllib.loads(text).get("tool", {})
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise GradblameError(f"not valid TOML: {error}") from None
    return tools.get("gradblame", {}) if isinstance(tools, dict) else {}


def _from_table(table: object) -> Settings:
    if not isinstance(table, dict):
        raise GradblameError("[tool.gradblame] must be a table")
    for key, value in table.items():
        if key not in _KEYS:
            raise GradblameError(f"unknown key {key!r} in [tool.gradblame]. {_nearest(key, _KEYS)}")
        if _KEYS[key] is bool and not isinstance(value, bool):
            raise GradblameError(f"{key} in [tool.gradblame] must be true or false")
        if _KEYS[key] is list and not (isinstance(value, list) and all(isinstance(v, str) for v in value)):
            raise GradblameError(f"{key} in [tool.gradblame] must be a list of strings")
    return Settings(
        deep_from=1 if table.get("deep") else None,
        ignore=tuple(table.get("ignore", ())),
        own=tuple(table.get("own", ())),
        strict=table.get("strict", False),
    )


def _nearest(word: str, known: Iterable[str]) -> str:
    import difflib

    choices = list(known)
    close = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(choices)}."
