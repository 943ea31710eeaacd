"""Branches that do nothing, and branches that make one ORM read and one write."""

from benchmarks.measure import branch_output
from benchmarks.site import flows
from benchmarks.site.flows import Output, State
from benchmarks.site.models import Credit


def read_and_write(state: State, item: int, index: int) -> Output:
    first = Credit.objects.get(pk=1)
    Credit.objects.create(amount=first.amount)
    return branch_output(item)


async def async_read_and_write(state: State, item: int, index: int) -> Output:
    first = await Credit.objects.aget(pk=1)
    await Credit.objects.acreate(amount=first.amount)
    return branch_output(item)


# Each kind's handler, and how many branches one run of it has.
KINDS = {
    "no-op def": (flows.branch, 50_000),
    "no-op async": (flows.async_branch, 50_000),
    "ORM def": (read_and_write, 3_000),
    "ORM async": (async_read_and_write, 3_000),
}
