from functools import cache

import httpx

from sample_site.indexer.reading.document import MAX_BYTES, BrokenLink, Document

_WORTH_RETRYING = (httpx.codes.REQUEST_TIMEOUT, httpx.codes.TOO_MANY_REQUESTS)


def is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def fetch(site: str, link: str = "") -> Document:
    """GET `link`, which is relative to the URL `site` or on the same host.

    A fault that may pass (a timeout, 429, 5xx) raises httpx's own error, so that the job is retried.
    """
    try:
        url = httpx.URL(site).join(link)
        with _client().stream("GET", url, extensions={"site": _host(httpx.URL(site))}) as response:
            if response.is_client_error and response.status_code not in _WORTH_RETRYING:
                raise BrokenLink(f"{str(url)!r} answered {response.status_code}.")
            response.raise_for_status()
            content = bytearray()
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) > MAX_BYTES:
                    break
    except (httpx.InvalidURL, httpx.UnsupportedProtocol, httpx.TooManyRedirects) as error:
        raise BrokenLink(f"{link or site!r} cannot be fetched: {error}") from error
    media_type = response.headers.get("content-type", "text/html").partition(";")[0].strip().lower()
    return Document(str(response.url.copy_with(fragment=None)), bytes(content), media_type, response.charset_encoding)


def _host(url: httpx.URL) -> str:
    return url.host.removeprefix("www.")


def _stay_on_site(request: httpx.Request) -> None:
    """Neither a sitemap nor a redirect may send the worker to another host."""
    if _host(request.url) != request.extensions["site"]:
        raise BrokenLink(f"{str(request.url)!r} is not on {request.extensions['site']}.")


@cache
def _client() -> httpx.Client:
    return httpx.Client(
        follow_redirects=True,
        timeout=20,
        headers={"User-Agent": "django-queuety-sample"},
        event_hooks={"request": [_stay_on_site]},
    )
