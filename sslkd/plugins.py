"""Finds a model or a method by its short name, or as `package.module:Class`."""

import importlib
from collections.abc import Callable, Mapping

from sslkd.errors import UserError, make_unknown_name_error


def resolve_plugin(kind: str, name: str, built_in: Mapping[str, Callable]) -> Callable:
    """The class that `name` stands for. `kind` is what an error calls it."""
    if name in built_in:
        return built_in[name]
    module, _, attribute = name.partition(":")
    if not attribute:
        raise make_unknown_name_error(kind, name, built_in)
    if module.endswith(".py") or not all(map(str.isidentifier, module.split("."))):
        raise UserError(
            f"Name the {kind} {name!r} as Python would import it: mine:Net for mine.py."
        )
    try:
        return getattr(importlib.import_module(module), attribute)
    except (AttributeError, ImportError, ValueError) as error:
        raise UserError(f"Cannot import the {kind} {name!r}: {error}.") from error
