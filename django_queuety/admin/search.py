"""Searching jobs by item. No index can help, so one request reads a bounded stretch and offers the next."""

from dataclasses import dataclass

from django.db.models import Q, QuerySet

from django_queuety import codec
from django_queuety.admin.listing import parse_id
from django_queuety.models import Job, Step

STRETCH = 200_000
MOST_MATCHES = 500


@dataclass(frozen=True)
class Found:
    ids: list[int]
    resume_after: int | None  # The last id that was read, if there may be more.


def search_jobs(
    jobs: QuerySet[Job], term: str, *, step: Step | None, after: int | None, newest_first: bool, by_item: bool
) -> Found:
    """Those whose index is the term or, with `by_item`, whose item contains it."""
    index, ids = parse_id(term.removeprefix("#")), jobs.order_by("-id" if newest_first else "id").values_list("id")
    matches, direct = Q(pk__in=[]), []
    if by_item:
        matches |= Q(stored_item__icontains=codec.encode(term)[1:-1])  # As it is stored, with its escapes.
    if index is not None and step is None:
        matches |= Q(index=index)
    elif index is not None and step and after is None and index < step.total:
        direct = [step.job_id(index)]
    if step and not by_item:
        return Found(direct, None)

    if after is not None:
        ids = ids.filter(id__lt=after) if newest_first else ids.filter(id__gt=after)
    edge = [pk for (pk,) in ids[STRETCH - 1 : STRETCH + 1]]
    last = edge[0] if len(edge) == 2 else None
    if last is not None:
        ids = ids.filter(id__gte=last) if newest_first else ids.filter(id__lte=last)
    found = [pk for (pk,) in ids.filter(matches)[:MOST_MATCHES]]
    return Found(direct + found, found[-1] if len(found) == MOST_MATCHES else last)
