import os
from pathlib import Path

import django

from sample_site.indexer.reading.document import MAX_BYTES, BadSource, BrokenLink, Document

DJANGO_PACKAGE = Path(django.__file__).parent  # Real files that every installation has.

MEDIA_TYPES = {
    **dict.fromkeys((".html", ".htm", ".xhtml"), "text/html"),
    **dict.fromkeys((".txt", ".md", ".rst", ".py", ".js", ".css"), "text/plain"),
}


def list_pages(root: Path) -> list[str]:
    """The pages under `root`, without hidden files and folders."""
    if not root.is_dir():
        raise BadSource(f"{str(root)!r} is neither a folder nor the http(s) URL of a sitemap.")
    pages = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        paths = (Path(folder, name) for name in names if not name.startswith("."))
        pages += [path.relative_to(root).as_posix() for path in paths if path.suffix.lower() in MEDIA_TYPES]
    return sorted(pages)


def read(root: Path, page: str) -> Document:
    path = (root / page).absolute()
    if not path.is_file():
        raise BrokenLink(f"{str(path)!r} is not a file.")
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    return Document(path.as_uri(), content, MEDIA_TYPES.get(path.suffix.lower(), "application/octet-stream"))
