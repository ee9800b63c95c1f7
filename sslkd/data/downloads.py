"""Files from the web, which appear on disk whole or not at all."""

from pathlib import Path

import requests
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from sslkd.errors import UserError
from sslkd.files import write_atomically

_PATIENCE_SECONDS = 60


def download(url: str, path: Path) -> None:
    """Saves `url` as `path`, unless an earlier call has."""
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with requests.get(url, stream=True, timeout=_PATIENCE_SECONDS) as response:
            response.raise_for_status()
            _save(response, path)
    except requests.RequestException as error:
        raise UserError(
            f"Cannot download {url}: {_reason(error)}. Run the same line again to go on from this "
            "file, or fetch the files another way and give their folder as --source."
        ) from error


def _save(response: requests.Response, path: Path) -> None:
    # With a length or with chunks, urllib3 raises on a body that ends early. Otherwise nobody can.
    if not (response.raw.length_remaining or response.raw.chunked):
        raise requests.RequestException("the server does not say how long it is")
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), DownloadColumn())
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = progress.add_task(path.name, total=response.raw.length_remaining)
    with progress, write_atomically(path) as partial, partial.open("wb") as file:
        for block in response.iter_content(2**20):
            progress.advance(task, file.write(block))


def _reason(error: requests.RequestException) -> str:
    match error:
        case requests.HTTPError(response=requests.Response() as response):
            return f"the server answered {response.status_code} {response.reason}"
        case requests.exceptions.ChunkedEncodingError():
            return "the connection was cut before the end"
    return str(error)
