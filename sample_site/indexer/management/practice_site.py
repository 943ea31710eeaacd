"""A loopback web site that is slow or broken on request, so that real workflows have something to go wrong with.

It serves Django's own files as /<behaviour>/<path>, each behaviour with a sitemap.txt:

    ok        at once, as under any name that is not listed here
    after-N   after N milliseconds
    stale     with other content
    outage    two pages in three fail, until `outage` is set to False
"""

import contextlib
import re
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import quote, unquote

from sample_site.indexer.reading import folder

SMALL_SITE = 90  # Pages. A slow site has all of Django's files, so that indexing it takes minutes.


class PracticeSite(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.pages = folder.list_pages(folder.DJANGO_PACKAGE)
        self.origin = f"http://127.0.0.1:{self.server_port}/"
        self.outage = True
        self.closing = threading.Event()

    def url(self, behaviour: str, page: str = "") -> str:
        return f"{self.origin}{behaviour}/{quote(page)}"

    def answer(self, behaviour: str, page: str) -> tuple[HTTPStatus, str, bytes]:
        delay = re.fullmatch(r"after-(\d{1,5})", behaviour)
        if page == "sitemap.txt":
            listed = self.pages if delay else self.pages[:SMALL_SITE]
            return HTTPStatus.OK, "text/plain", "\n".join(self.url(behaviour, each) for each in listed).encode()
        if page not in self.pages:
            return HTTPStatus.NOT_FOUND, "text/plain", b""
        if delay:
            self.closing.wait(int(delay[1]) / 1000)
        if behaviour == "outage" and self.outage and (number := self.pages.index(page)) % 3:
            return HTTPStatus.SERVICE_UNAVAILABLE if number % 4 else HTTPStatus.FORBIDDEN, "text/plain", b""
        document = folder.read(folder.DJANGO_PACKAGE, page)
        return HTTPStatus.OK, document.media_type, b"An old copy." if behaviour == "stale" else document.content


class _Handler(BaseHTTPRequestHandler):
    server: PracticeSite

    def do_GET(self) -> None:
        behaviour, _, page = unquote(self.path).lstrip("/").partition("/")
        status, media_type, content = self.server.answer(behaviour, page)
        with contextlib.suppress(ConnectionError):  # A worker that stops hangs up.
            self.send_response(status)
            self.send_header("Content-Type", media_type)
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, format: str, *args: Any) -> None:
        pass
