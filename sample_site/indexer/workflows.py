"""`index_site` plans a source's pages, indexes each in a branch of its own, sums up and publishes.

index_site.dispatch({"source": "/srv/docs"})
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
        pages = reading.list_pages(state["source"])
        site, _ = Site.objects.get_or_create(source=state["source"])
        return {"site_id": site.pk, "pages": pages}


class IndexPage:
    def config(self) -> State:
        return {"max_attempts": 3, "backoff": [1, 3], "timeout": 120}

    def handle_item(self, state: State, item: str, index: int) -> State:
        document = reading.read_page(state["source"], item)
        title, text = document.title_and_text()
        fields = {"title": title, "text": text, "word_count": len(text.split()), "run_id": current_job.workflow_id}
        # An upsert, because a handler may run more than once.
        Page.objects.update_or_create(site_id=state["site_id"], url=document.url, defaults=fields)
        return {"title": title, "words": fields["word_count"]}


class IndexSummary:
    def reduce(self, state: State, for_each: State) -> State:
        return {
            "indexed_count": for_each["succeeded"],
            "broken_count": for_each["failed"],
            "word_count": sum(result["output"]["words"] for result in for_each["results"]),
        }


class PublishIndex:
    def handle(self, state: State) -> State:
        with transaction.atomic():
            site = Site.objects.get(pk=state["site_id"])
            removed, _ = site.pages.exclude(run_id=current_job.workflow_id).delete()
            site.page_count = site.pages.count()
            site.word_count = state["word_count"]
            site.published_at = timezone.now()
            site.save()
        return {"removed_count": removed, "published_at": site.published_at}


index_site = (
    workflow("index_site")
    .then(PlanPages)
    .for_each(
        items_key="pages",
        handler_class=IndexPage,
        result_key="page_results",
        reducer_class=IndexSummary,
        name="index_pages",
        concurrency=8,  # However many workers there are, the site gets eight requests at a time.
        max_failures="50%",  # Broken links are normal. A site with mostly broken links is down, and keeps its index.
    )
    .then(PublishIndex)
)
