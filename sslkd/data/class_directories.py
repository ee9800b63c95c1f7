"""Images whose folders name their class, and perhaps their split."""

from pathlib import Path

from sslkd.data.images import find_images
from sslkd.data.name_matching import canonicalize_name
from sslkd.data.records import SPLIT_NAMES, Records, as_rows
from sslkd.errors import UserError, format_list


def read_class_folders(root: Path) -> Records:
    """Reads `root/CLASS/...` or `root/SPLIT/CLASS/...`. An image outside a class is unlabeled."""
    files = find_images(root)
    if not files:
        raise UserError(f"There are no images in {root}.")
    folders = [image.split("/")[:-1] for image in files]
    tops = {path[0] for path in folders if path}
    others = {top for top in tops if not _split(top)}
    # A folder called "train" or "valid" that holds only images can be a class like any other.
    splits = {path[0] for path in folders if path[1:] and _split(path[0]) not in ("", "unlabeled")}
    if splits and others:
        raise UserError(
            f"{root} has split folders ({format_list(sorted(splits))}) beside other folders of "
            f"images ({format_list(sorted(others))}). Move those into a split folder, or out of "
            f"{root.name}."
        )
    spellings: dict[tuple[str, ...], str] = {}
    for *above, name in {tuple(path[: 1 if others else 2]) for path in folders if path}:
        if (other := spellings.setdefault((*above, canonicalize_name(name)), name)) != name:
            raise UserError(
                f"The folders {format_list(sorted([name, other]))} in {root} would be one class. "
                "Merge them, or give them names that differ in more than case and spaces."
            )
    placed = [_place(path, by_split=not others) for path in folders]
    rows = as_rows(
        id=list(files),
        split=[split for split, _ in placed],
        label=[label for _, label in placed],
        source=list(files.values()),
    )
    below = "" if others else f" below {format_list(sorted(tops))}"
    return Records(rows, (f"Classes are the folders{below} in {root}.",))


def _split(folder: str) -> str:
    return SPLIT_NAMES.get(canonicalize_name(folder), "")


def _place(folders: list[str], *, by_split: bool) -> tuple[str, str]:
    """The split and the label of an image in these nested folders."""
    split = "train"
    if by_split and folders:
        split, folders = _split(folders[0]), folders[1:]
    label = folders[0] if folders else ""
    if split == "unlabeled" or _split(label) == "unlabeled":
        label = ""
    return "train" if split == "labeled" else split, label
