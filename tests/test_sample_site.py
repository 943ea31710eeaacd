"""The sample site: how it reads sources, and its commands under real workers."""

import gzip
import hashlib
import json
import os
import re
import signal
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from django.conf import settings

from django_queuety.testing import drain
from sample_site.indexer import reading
from sample_site.indexer.mirrors import first_mirror, verify_page
from sample_site.indexer.reading import document
from sample_site.indexer.reading.document import BadSource, BrokenLink, Unreadable
from sample_site.serving import serving
from tests.support import wait_until
from tests.support.commands import is_running

NAMESPACE = 'xmlns="http://www.sitemaps.org/schemas/sitemap/0.9"'


class Routes(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, content = self.server.routes.get(self.path, (404, {}, b""))
        self.server.requested.append(self.path)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *args):
        pass


class WebSite(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Routes)
        self.routes, self.requested = {}, []
        self.origin = f"http://127.0.0.1:{self.server_port}"

    def add(self, path, content=b"", media_type="text/html", status=200, **headers):
        content = content.encode() if isinstance(content, str) else content
        self.routes[path] = (status, {"Content-Type": media_type, **headers}, content)
        return self.origin + path


@pytest.fixture
def site():
    server = WebSite()
    with serving(server):
        yield server


def urlset(*links):
    return f"<urlset {NAMESPACE}>{''.join(f'<url><loc>{link}</loc></url>' for link in links)}</urlset>"


def html(title, body="one two three"):
    return f"<html><head><title>{title}</title></head><body>{body}</body></html>"


@pytest.mark.parametrize(
    "write",
    [
        lambda *links: urlset(*links),
        lambda *links: urlset(*links).replace(NAMESPACE, ""),
        lambda *links: urlset(*links, links[0], f"{links[1]}#top"),
        lambda *links: urlset(*(f"\n <![CDATA[{link}]]>\n" for link in links)),
        lambda *links: urlset(*links).replace("</loc>", '</loc><i:image xmlns:i="i"><i:loc>a.png</i:loc></i:image>'),
        lambda *links: '\ufeff\n<?xml version="1.0" encoding="UTF-8"?>' + urlset(*links),
        lambda *links: ('<?xml version="1.0" encoding="UTF-16"?>' + urlset(*links)).encode("utf-16"),
        lambda *links: ('<?xml version="1.0" encoding="ISO-8859-1"?>' + urlset(*links)).encode("latin-1"),
        lambda *links: gzip.compress(urlset(*links).encode()),
        lambda *links: "\r\n\r\n".join(links),
    ],
    ids=["plain", "no-namespace", "repeats", "cdata", "images", "bom", "utf-16", "latin-1", "gzip", "text"],
)
def test_every_form_of_sitemap_gives_the_same_pages(site, write):
    links = [f"{site.origin}/a.html", f"{site.origin}/café.html"]
    assert reading.list_pages(site.add("/sitemap", write(*links), "application/octet-stream")) == links


def test_a_sitemap_index_is_followed_and_may_refer_to_itself(site):
    site.add("/one.xml", urlset("/a", "/b"))
    site.add("/two.xml.gz", gzip.compress(urlset("/b", "/c").encode()))
    entries = "".join(f"<sitemap><loc>/{name}</loc></sitemap>" for name in ("one.xml", "index.xml", "two.xml.gz"))
    index = site.add("/index.xml", f"<sitemapindex {NAMESPACE}>{entries}</sitemapindex>")
    assert reading.list_pages(index) == [f"{site.origin}/{name}" for name in "abc"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (html("Home"), "its root is <html>"),
        (urlset("/a")[:-4], "XML is malformed"),
        ("User-agent: *", "line 1 is not a URL"),
        (gzip.compress(urlset("/a").encode(), mtime=0)[:-12], "damaged gzip"),
        (urlset(), "has no pages"),
    ],
    ids=["html", "cut-short", "robots", "bad-gzip", "empty"],
)
def test_a_bad_sitemap_is_refused_with_its_cause(site, content, cause):
    with pytest.raises(BadSource, match=cause):
        reading.list_pages(site.add("/sitemap.xml", content))


def test_a_sitemap_that_unzips_past_the_limit_is_refused(site, monkeypatch):
    monkeypatch.setattr(document, "MAX_BYTES", 1000)
    with pytest.raises(Unreadable, match="larger than 1,000 bytes"):
        reading.list_pages(site.add("/sitemap.xml.gz", gzip.compress(b" " * 2000)))


@pytest.mark.parametrize(
    ("content", "media_type"),
    [
        (html("Привет").encode(), "text/html"),
        (html("Привет").encode("utf-16"), "text/html"),
        (html("Привет").encode("koi8-r"), "Text/HTML; charset=KOI8-R"),
        (html("Привет").replace("<head>", '<head><meta charset="windows-1251">').encode("cp1251"), "text/html"),
        (html("\n Привет ", "<script>x = 1</script><p>one</p><p>two<br>three").encode(), "text/html"),
    ],
    ids=["utf-8", "bom", "header", "meta", "untidy"],
)
def test_a_page_is_read_as_a_browser_shows_it(site, content, media_type):
    page = reading.read_page(site.origin, site.add("/page", content, media_type))
    assert page.title_and_text() == ("Привет", "one two three")


def test_only_faults_that_may_pass_are_left_to_be_retried(site):
    with pytest.raises(BrokenLink, match="answered 404"):
        reading.read_page(site.origin, "/missing")
    with pytest.raises(BrokenLink, match="redirects"):
        reading.read_page(site.origin, site.add("/loop", status=302, Location="/loop"))
    with pytest.raises(Unreadable, match="application/pdf"):
        reading.read_page(site.origin, site.add("/a.pdf", "%PDF", "application/pdf")).title_and_text()
    for status in (429, 503):
        with pytest.raises(httpx.HTTPStatusError):
            reading.read_page(site.origin, site.add("/busy", status=status))


def test_neither_a_link_nor_a_redirect_leaves_the_host(site):
    under_another_name = site.add("/other", html("Other")).replace("127.0.0.1", "localhost")
    for link in (under_another_name, site.add("/hop", status=302, Location=under_another_name)):
        with pytest.raises(BrokenLink, match=r"is not on 127\.0\.0\.1"):
            reading.read_page(site.origin, link)
    assert site.requested == ["/hop"]


def test_a_folder_lists_its_visible_text_files(tmp_path):
    for name in ("b.HTML", "sub/a.md", "logo.png", ".hidden.txt", ".git/x.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("word")
    assert reading.list_pages(str(tmp_path)) == ["b.HTML", "sub/a.md"]
    with pytest.raises(BadSource, match="neither a folder nor"):
        reading.list_pages(str(tmp_path / "nowhere"))


def test_the_mirror_workflows_end_early(db, tmp_path):
    mirrors = [tmp_path / name for name in ("empty", "stale", "good", "also-good", "spare")]
    for mirror in mirrors[1:]:
        mirror.mkdir()
        (mirror / "a.txt").write_text("old" if mirror.name == "stale" else "new")
    empty, stale, *good = map(str, mirrors)
    digest = hashlib.sha256(b"new").hexdigest()

    race = first_mirror.dispatch({"mirrors": [empty, good[0]], "page": "a.txt"})
    vote = verify_page.dispatch({"mirrors": [empty, stale, *good], "page": "a.txt", "sha256": digest})
    lost = verify_page.dispatch({"mirrors": [empty, stale, good[0]], "page": "a.txt", "sha256": digest})
    drain()

    assert race.wait().state["fastest_mirror"] == good[0]
    assert race.state["sha256"] == digest
    assert len(set(vote.wait().state["confirmed_by"]) & set(good)) == vote.state["copies"]["succeeded"] == 2
    assert lost.wait().status == "failed"


@pytest.fixture
def sample(request, manage, tmp_path):
    """Starts commands under the sample site's own settings, on a new database of the kind under test."""
    if settings.TEST_DB == "postgresql":
        url = request.getfixturevalue("postgres_server").create_database(f"sample_{uuid.uuid4().hex}")
    else:
        url = f"sqlite:///{tmp_path / 'sample.sqlite3'}"

    def start(*arguments):
        return manage(*arguments, env={"DJANGO_SETTINGS_MODULE": "sample_site.settings", "DATABASE_URL": url})

    assert start("migrate").wait() == 0
    return start


def query(sample, expression):
    return run_script(sample, f"import json; print(json.dumps({expression}))")


def run_script(sample, script):
    """The JSON that it prints."""
    command = sample("shell", "--verbosity", 0, "-c", script)
    assert command.wait() == 0
    return json.loads(command.log)


def test_index_site_indexes_a_folder_and_then_its_changes(sample, tmp_path):
    root = tmp_path / "a site"
    root.mkdir()
    (root / "a.html").write_text(html("First \x1b[2J"))
    (root / "gone.html").write_text(html("Gone"))
    (root / os.fsdecode(b"caf\xe9.txt")).write_bytes(b"nul\0inside")
    (root / "dangling.html").symlink_to("nowhere")

    first = sample("index_site", root)
    assert first.wait(60) == 0
    assert "Status: completed" in first.log
    assert "Indexed 3 pages with 8 words; 1 could not be read." in first.log
    assert "BrokenLink" in first.log
    assert "\x1b" not in first.log

    (root / "a.html").write_text(html("Second"))
    (root / "gone.html").unlink()
    assert sample("index_site", root).wait(60) == 0
    pages = query(sample, "sorted(Page.objects.values_list('title', 'text', 'site__page_count'))")
    assert pages == [["Second", "one two three", 2], ["caf\ufffd.txt", "nul inside", 2]]


def test_index_site_indexes_a_sitemap_and_fails_when_the_site_is_gone(sample, site):
    links = [site.add(f"/{number}", html(f"Page {number}")) for number in range(5)]
    sitemap = site.add("/sitemap.xml", urlset(*links, "/missing"))
    indexed = sample("index_site", sitemap)
    assert indexed.wait(60) == 0
    assert "Indexed 5 pages with 15 words; 1 could not be read." in indexed.log
    assert "... and 2 more" in indexed.log

    site.routes = {"/sitemap.xml": site.routes["/sitemap.xml"]}
    failed = sample("index_site", sitemap)
    assert failed.wait(60) == 1
    assert "Status: failed" in failed.log
    assert query(sample, "Page.objects.filter(is_published=True).count()") == 5


def test_the_demo_ends_by_itself_with_three_published_sites(sample):
    demo = sample("index_site")
    assert demo.wait(100) == 0
    assert demo.log.count("(completed)") == 3 and "Approved by 'manage.py index_site', and published." in demo.log
    counts = query(sample, "[[s.page_count, s.pages.filter(is_published=True).count()] for s in Site.objects.all()]")
    assert len(counts) == 3 and all(stamped == published > 0 for stamped, published in counts)


def test_nothing_is_published_before_the_approval_and_a_rejection_discards_the_drafts(sample, site, tmp_path):
    (tmp_path / "a.html").write_text(html("Old"))
    sources = [str(tmp_path), site.add("/sitemap.xml", urlset(site.add("/b", html("Other"))))]
    assert sample("index_site", *sources, tmp_path).wait(60) == 0
    (tmp_path / "a.html").write_text(html("New"))
    script = f"""
import json
from django_queuety import reject_workflow
from django_queuety.testing import drain
from sample_site.indexer.workflows import index_site

run, pages = index_site.dispatch({{"sources": {sources!r}}}), Page.objects.values_list("title", "is_published")
drain()
waiting = sorted(pages.all())
reject_workflow(run)
drain()
print(json.dumps([waiting, sorted(pages.all())]))
"""
    waiting, rejected = run_script(sample, script)
    assert rejected == [["Old", True], ["Other", True]]
    assert waiting == sorted([*rejected, ["New", False], ["Other", False]])


def test_showcase_gives_a_login_and_runs_to_look_at(sample):
    showcase = sample("showcase", "--port", 0)
    showcase.wait_for_log("Ctrl-C", timeout=90)
    runs = re.findall(r"Run (\d+) \((\w+)\)", showcase.log)
    assert [status for _, status in runs] == ["completed", "completed", "completed", "failed", "running", "running"]
    shown = dict(re.findall(r"(\w+): +(\S+)$", showcase.log, re.MULTILINE))

    with httpx.Client(follow_redirects=True, trust_env=False, timeout=30) as browser:
        login = browser.get(shown["Admin"])
        form = {"username": shown["Username"], "password": shown["Password"]}
        listing = browser.post(login.url, data={**form, "csrfmiddlewaretoken": browser.cookies["csrftoken"]})
        assert "verify_page" in listing.text
        assert browser.get(listing.url.join("/static/admin/css/base.css")).status_code == 200

    (failed_id, _), (waiting_id, _) = runs[3:5]
    open_approvals = "list(Step.objects.filter(kind='approval', status='running').values_list('workflow', flat=True))"
    assert query(sample, open_approvals) == [int(waiting_id)]
    assert sample("queuety", "retry", failed_id).wait() == 0
    wait_until(lambda: int(failed_id) in query(sample, open_approvals))

    children = showcase.children()
    showcase.signal_group(signal.SIGINT)
    assert showcase.wait() == 0
    wait_until(lambda: not any(map(is_running, children)))
    assert query(sample, "User.objects.get().has_usable_password()") is False
