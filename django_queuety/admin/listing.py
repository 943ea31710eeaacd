"""Change lists whose cost does not grow with the table."""

from typing import Any

from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import PAGE_VAR, ChangeList
from django.core.paginator import Paginator
from django.http import HttpRequest
from django.utils.functional import cached_property
from django.utils.translation import gettext as _

from django_queuety.reports.wording import number

COUNT_AHEAD = 10_000


def parse_id(text: str | None) -> int | None:
    """The number, if an id column could hold it."""
    return int(text) if text and len(text) < 20 and text.isdecimal() and int(text) < 2**63 else None


def parse_label(term: str) -> tuple[str, int | None]:
    """The name and the id in `index_site #4`. `#4` and `4` have an empty name."""
    name, _hash, digits = term.rpartition("#")
    return name.strip(), parse_id(digits)


class CappedPaginator(Paginator):  # type: ignore[type-arg]
    """Counts only so far past the page that is asked for, so that the last page shown always leads to more."""

    def __init__(self, queryset: Any, per_page: int, request: HttpRequest) -> None:
        super().__init__(queryset, per_page)
        self._keys = queryset.values("pk").order_by()
        page = min(parse_id(request.GET.get(PAGE_VAR)) or 1, 10**9)
        self.cap = (page - 1) * per_page + COUNT_AHEAD

    @cached_property
    def count(self) -> int:
        return int(self._keys[: self.cap].count())


class BoundedChangeList(ChangeList):
    model_admin: Any
    paginator: Any

    def __init__(self, request: HttpRequest, *args: Any, **kwargs: Any) -> None:
        self.request = request
        super().__init__(request, *args, **kwargs)

    def get_filters(self, request: HttpRequest) -> Any:
        if any("\0" in value for values in self.get_filters_params().values() for value in values):
            raise IncorrectLookupParameters  # PostgreSQL refuses to compare it.
        return super().get_filters(request)

    def get_ordering(self, request: HttpRequest, queryset: Any) -> list[Any]:
        """One column, with ties broken by id in the same direction, which is the order of its index."""
        first = super().get_ordering(request, queryset)[0]
        if not isinstance(first, str):
            return [first, "-id"]
        return list(dict.fromkeys([first, "-id" if first.startswith("-") else "id"]))

    def get_results(self, request: HttpRequest) -> None:
        super().get_results(request)
        if self.count_note() or not (self.has_active_filters or self.query):
            # This hides "N results (Show all)", where N is only the cap or all are on show.
            self.full_result_count = self.result_count
        self.result_list = list(self.result_list)
        self.model_admin.prepare_rows(self.model_admin.viewer(request), self.result_list)

    def notes(self) -> list[str]:
        return list(self.model_admin.list_notes(self))

    def count_note(self) -> str:
        if self.result_count < self.paginator.cap:
            return ""
        return _("Counting stopped at %s. Later pages count further.") % number(self.result_count)
