"""Sitemaps as sitemaps.org defines them: XML, an index of other sitemaps, or plain text; gzipped or not."""

import gzip
import io
import zlib
from dataclasses import replace
from urllib.parse import urldefrag, urljoin

from lxml import etree

from sample_site.indexer.reading import web
from sample_site.indexer.reading.document import MAX_BYTES, BadSource, Document

MAX_SITEMAPS = 1000


def list_pages(url: str) -> list[str]:
    """Every page that the sitemap and those it refers to name, once each and in order."""
    sitemaps, pages = [url], []
    for link in sitemaps:  # It grows as indexes are read.
        its_pages, its_sitemaps = parse(web.fetch(url, link))
        pages += its_pages
        sitemaps += [found for found in dict.fromkeys(its_sitemaps[: MAX_SITEMAPS + 1]) if found not in sitemaps]
        if len(sitemaps) > MAX_SITEMAPS:
            raise BadSource(f"{url!r} refers to more than {MAX_SITEMAPS:,} sitemaps.")
    return list(dict.fromkeys(pages))


def parse(document: Document) -> tuple[list[str], list[str]]:
    """The pages and the further sitemaps that one sitemap names."""
    text = _unzipped(document).decode().strip()
    if not text.startswith("<"):
        return _lines(document.url, text), []
    try:
        root = etree.fromstring(text.encode(), etree.XMLParser(encoding="utf-8", resolve_entities=False))
    except etree.XMLSyntaxError as error:
        raise BadSource(f"{document.url!r} is not a sitemap, as its XML is malformed: {error.msg}") from error
    if (kind := etree.QName(root).localname) not in ("urlset", "sitemapindex"):
        raise BadSource(f"{document.url!r} is not a sitemap: its root is <{kind}>, not <urlset> or <sitemapindex>.")
    # One level down only: an image's or a video's <loc> lies deeper.
    links = (str(loc.xpath("string()")).strip() for loc in root.iterfind("*/{*}loc"))
    found = [_absolute(document.url, link) for link in links if link]
    return (found, []) if kind == "urlset" else ([], found)


def _unzipped(document: Document) -> Document:
    # By content and not by name: some servers unzip a .gz in transit, and others do not.
    if not document.content.startswith(b"\x1f\x8b"):
        return document
    try:
        with gzip.open(io.BytesIO(document.content)) as file:
            return replace(document, content=file.read(MAX_BYTES + 1))
    except (OSError, EOFError, zlib.error) as error:
        raise BadSource(f"{document.url!r} is a damaged gzip file: {error}") from error


def _lines(url: str, text: str) -> list[str]:
    lines = [line.strip() for line in text.splitlines()]
    for number, line in enumerate(lines, 1):
        if line and not web.is_url(line):
            raise BadSource(f"{url!r} is not a sitemap: line {number} is not a URL: {line[:80]!r}")
    return [_absolute(url, line) for line in lines if line]


def _absolute(base: str, link: str) -> str:
    try:
        return urldefrag(urljoin(base, link)).url
    except ValueError:
        return link  # Its own branch reports it, and the other pages go on.
