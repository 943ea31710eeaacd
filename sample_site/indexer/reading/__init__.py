"""Finds and reads the pages of a source: a folder, or the URL of a sitemap. Uses no database."""

from pathlib import Path

from sample_site.indexer.reading import folder, sitemap, web
from sample_site.indexer.reading.document import BadSource, Document


def list_pages(source: str) -> list[str]:
    """Paths within the folder, or the sitemap's URLs."""
    pages = sitemap.list_pages(source) if web.is_url(source) else folder.list_pages(Path(source))
    if not pages:
        raise BadSource(f"{source!r} has no pages to index.")
    return pages


def read_page(source: str, page: str) -> Document:
    return web.fetch(source, page) if web.is_url(source) else folder.read(Path(source), page)
