"""Reading the admin through Django's test client."""

import html
import re

from django.urls import reverse
from django.utils.html import strip_tags


def url(model, view, *arguments, site="admin"):
    return reverse(f"{site}:django_queuety_{model}_{view}", args=arguments)


def page_of(row, view="change"):
    return url(row._meta.model_name, view, row.pk)


def text(response):
    """What a person reads, on one line."""
    assert response.status_code == 200
    return " ".join(html.unescape(strip_tags(response.content.decode().replace("<", " <"))).split())


def notices(response):
    return [str(message) for message in response.context["messages"]]


def listed(response):
    assert response.status_code == 200
    return list(response.context["cl"].result_list)


def crawl(client, start, prefix="/admin/django_queuety/"):
    """By address, each page that links lead to from `start`, but for sorted lists and combined filters."""
    found, waiting = {}, [start]
    while waiting:
        address = waiting.pop()
        if address not in found:
            found[address] = client.get(address)
            for link in re.findall(r'(?:href|data-live-url)="([^"#]+)', found[address].content.decode()):
                link = html.unescape(link)
                if link.startswith(prefix) and "_changelist_filters" not in link:
                    waiting.append(link)
    return found


def links(response):
    return set(map(html.unescape, re.findall(r'href="([^"#]+)', response.content.decode())))


def labels(response):
    """Those of the buttons in a page's heading."""
    return re.findall(r'<a id="btn-[^>]*>([^<]*)', response.content.decode())
