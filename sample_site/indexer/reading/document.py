from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from bs4 import BeautifulSoup, UnicodeDammit

from django_queuety import PermanentError

MAX_BYTES = 50 * 1024 * 1024  # The sitemap protocol's limit, used for pages too.
HTML_TYPES = ("text/html", "application/xhtml+xml")


class BadSource(PermanentError):
    """The folder or sitemap gives no list of pages."""


class BrokenLink(PermanentError):
    """The page is not there, or may not be read."""


class Unreadable(PermanentError):
    """The page is too large, or is not text."""


@dataclass(frozen=True)
class Document:
    url: str
    content: bytes
    media_type: str
    charset: str | None = None

    def __post_init__(self) -> None:
        if len(self.content) > MAX_BYTES:
            raise Unreadable(f"{self.url!r} is larger than {MAX_BYTES:,} bytes.")

    def decode(self) -> str:
        encodings = [self.charset] if self.charset else []
        decoded = UnicodeDammit(self.content, user_encodings=encodings, is_html=self.media_type in HTML_TYPES)
        return decoded.unicode_markup or ""

    def title_and_text(self) -> tuple[str, str]:
        """What a reader sees. A page with no title of its own takes its file's name."""
        if self.media_type in HTML_TYPES:
            title, text = _read_html(self.decode())
        elif self.media_type.startswith("text/"):
            title, text = "", self.decode()
        else:
            raise Unreadable(f"{self.url!r} is {self.media_type!r}, not HTML or text.")
        name = unquote(urlsplit(self.url).path.rpartition("/")[2])
        return _tidy(title) or _tidy(name) or self.url, _tidy(text)


def _read_html(markup: str) -> tuple[str, str]:
    soup = BeautifulSoup(markup, "lxml")
    heading = (soup.head and soup.head.title) or soup.h1  # No CSS selector: they fail on Python 3.11.2.
    return heading.get_text() if heading else "", soup.body.get_text(" ") if soup.body else ""


def _tidy(text: str) -> str:
    return " ".join(text.replace("\0", " ").split())  # PostgreSQL stores no NUL.
