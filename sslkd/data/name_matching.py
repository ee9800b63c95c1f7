"""When two spellings name the same class, group or image."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Int

_IMAGE_EXTENSIONS = (".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp")
# A number as programs print a float. Without the sign, 1E5 is more likely a name.
_FLOAT = re.compile(r"-?[0-9]{1,15}(\.0+|(\.[0-9]+)?[eE][-+]0[0-9])")


def tidy(name: str) -> str:
    """`name` without stray spaces, and `1` for `1.0` or `1e+00`."""
    name = unicodedata.normalize("NFC", " ".join(name.split()))
    return str(int(float(name))) if _FLOAT.fullmatch(name) and float(name).is_integer() else name


def canonicalize_name(name: str) -> str:
    """What all spellings of one class or group have in common."""
    if not name.isascii():
        name = unicodedata.normalize("NFKC", name)  # Full-width letters and digits become plain.
    return tidy(name).casefold().removesuffix(".") or name.strip()


def without_extension(name: str) -> str:
    """`name` less an image extension. Any other dot is part of the name."""
    return name.rpartition(".")[0] if name.lower().endswith(_IMAGE_EXTENSIONS) else name


def canonicalize_image_id(name: str) -> str:
    """What is left of an image's id after people and spreadsheets have retyped it."""
    key = canonicalize_name(without_extension(name)).replace("\\", "/").removeprefix("./")
    folder, slash, stem = key.rpartition("/")
    return folder + slash + (stem.lstrip("0") or "0") if stem.isdigit() else key


def match(names: Sequence[str], paths: Sequence[str]) -> pd.DataFrame:
    """The positions of each `name` and the `path` that it fits best: ideally one pair for each.

    A name may leave out the extension and leading folders. Letter case, the direction of slashes
    and leading zeros count only where they tell paths apart.
    """
    pairs = [pd.DataFrame({"name": [], "path": []}, dtype=int)]
    pending = np.arange(len(names))
    keys: list[Callable[[str], str]] = [str, without_extension, canonicalize_image_id]
    for key in keys:
        if not len(pending):
            break
        wanted = _forms([key(names[row]) for row in pending.tolist()], name=pending)
        for offered in _whole_then_tails(list(map(key, paths))):
            if set(wanted["form"].tolist()).isdisjoint(offered["form"].tolist()):
                continue  # Far quicker to see than with a merge.
            pairs.append(wanted.merge(offered, on="form")[["name", "path"]])
            if (wanted := wanted[~wanted["name"].isin(pairs[-1]["name"])]).empty:
                break
        pending = wanted["name"].to_numpy()
    return pd.concat(pairs).sort_values(["name", "path"], ignore_index=True)


def _whole_then_tails(paths: list[str]) -> Iterator[pd.DataFrame]:
    """The paths, and then all that is left of them as leading folders are dropped."""
    levels = [_forms(paths, path=np.arange(len(paths)))]
    yield levels[0]
    while len(level := levels[-1]):
        tails = [form.partition("/")[2] for form in level["form"].tolist()]
        level = _forms(tails, path=level["path"].to_numpy())
        levels.append(level[level["form"].to_numpy() != ""])
    if levels[1:]:
        yield pd.concat(levels[1:])


def _forms(forms: list[str], **positions: Int[np.ndarray, " N"]) -> pd.DataFrame:
    return pd.DataFrame({"form": pd.Series(forms, dtype=object), **positions})
