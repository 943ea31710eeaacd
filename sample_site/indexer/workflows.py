"""`index_site` reads each of several sites in a child run, asks a person, and then publishes them all.

index_site.dispatch({"sources": ["/srv/docs", "https://example.org/sitemap.xml"]})
"""

from typing import Any

from django.db import transaction
from django.utils import timezone

from django_queuety import current_job, workflow
from sample_site.indexer import reading
from sample_site.indexer.models import Page, Site

State = dict[str, Any]


class PlanPages:
    def handle(self, state: State) -> State:
        source = state["item"]
        pages = reading.list_pages(source)
        site, _ = Site.objects.get_or_create(source=source)
        return {"site_id": site.pk, "run_id": current_job.workflow_id, "pages": pages}


class DiscardDrafts:
    def undo(self, state: State, output: State | None) -> None:
        Page.objects.filter(run_id=current_job.workflow_id, is_published=False).delete()


class IndexPage:
    def config(self) -> State:
        return {"max_attempts": 3, "backoff": [1, 3], "timeout": 120}

    def handle_item(self, state: State, item: str, index: int) -> State:
        document = reading.read_page(state["item"], item)
        title, text = document.title_and_text()
        fields = {"site_id": state["site_id"], "title": title, "text": text, "word_count": len(text.split())}
        # An upsert, because a handler may run more than once.
        Page.objects.update_or_create(run_id=state["run_id"], url=document.url, defaults=fields)
        return {"title": title, "words": fields["word_count"]}


class IndexSummary:
    def reduce(self, state: State, for_each: State) -> State:
        return {
            "indexed_count": for_each["succeeded"],
            "broken_count": for_each["failed"],
            "word_count": sum(result["output"]["words"] for result in for_each["results"]),
        }


class ListSites:
    def reduce(self, state: State, for_each: State) -> State:
        return {"sites": {result["item"]: result["output"] for result in for_each["results"]}}


class PublishIndex:
    def handle(self, state: State) -> State:
        now = timezone.now()
        with transaction.atomic():
            for _source, read in sorted(state["sites"].items()):  # In one order, so that two runs cannot deadlock.
                site = Site.objects.select_for_update().get(pk=read["site_id"])
                site.pages.filter(is_published=True).exclude(run_id=read["run_id"]).delete()
                site.page_count = site.pages.filter(run_id=read["run_id"]).update(is_published=True)
                site.word_count, site.published_at = read["word_count"], now
                site.save()
        return {"published_at": now}


read_site = (
    workflow("read_site")
    .then(PlanPages, undo=DiscardDrafts)
    .for_each(
        items_key="pages",
        handler_class=IndexPage,
        result_key="page_results",
        reducer_class=IndexSummary,
        name="index_pages",
        concurrency=8,  # However many workers there are, the site gets eight requests at a time.
        max_failures="50%",  # Broken links are normal. A site with mostly broken links is down, and keeps its index.
    )
)

index_site = (
    workflow("index_site")
    .for_each(
        items_key="sources",
        handler_class=read_site,
        result_key="site_results",
        reducer_class=ListSites,
        name="read_sites",
        output_keys=["site_id", "run_id", "indexed_count", "broken_count", "word_count"],
    )
    .wait_for_approval("review", prompt="Publish the new index of these sites?", show=["sites"])
    .then(PublishIndex)
)
