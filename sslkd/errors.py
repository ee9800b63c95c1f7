"""The error that users are meant to read."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A problem with a setting or a file. The command line prints it without a traceback."""


def format_list(items: Iterable[object], limit: int = 10) -> str:
    """Joins the first `limit` items with commas and counts the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def make_unknown_name_error(kind: str, name: str, choices: Iterable[str]) -> UserError:
    """The error for a name that is not among `choices`, with a close match if there is one."""
    choices = sorted(choices)
    # The section of a dotted key would make all keys of that section look similar.
    leaves = {choice: choice.rpartition(".")[2] for choice in choices}
    similar = difflib.get_close_matches(name.rpartition(".")[2], leaves.values(), cutoff=0.7)
    close = difflib.get_close_matches(name, [x for x in choices if leaves[x] in similar], 1, 0)
    hint = f"Did you mean {close[0]!r}?" if close else f"Choose from: {format_list(choices, 50)}."
    return UserError(f"Unknown {kind} {name!r}. {hint}")
