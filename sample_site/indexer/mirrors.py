"""Two workflows that end early. A mirror is a folder, or a URL that ends in a slash.

first_mirror.dispatch({"mirrors": [...], "page": "index.html"})
verify_page.dispatch({"mirrors": [...], "page": "index.html", "sha256": "..."})
"""

import hashlib
from typing import Any

from django_queuety import ForEachMode, PermanentError, workflow
from sample_site.indexer import reading

State = dict[str, Any]


class WrongContent(PermanentError):
    pass


def read_copy(state: State, item: str, index: int) -> State:
    document = reading.read_page(item, state["page"])
    return {"url": document.url, "sha256": hashlib.sha256(document.content).hexdigest()}


def check_copy(state: State, item: str, index: int) -> State:
    copy = read_copy(state, item, index)
    if copy["sha256"] != state["sha256"]:
        raise WrongContent(f"{copy['url']!r} has the digest {copy['sha256']}.")
    return copy


def keep_winner(state: State, for_each: State) -> State:
    return {"fastest_mirror": for_each["winner"]["item"], "sha256": for_each["winner"]["output"]["sha256"]}


def list_witnesses(state: State, for_each: State) -> State:
    return {"confirmed_by": [result["item"] for result in for_each["results"]]}


first_mirror = workflow("first_mirror").for_each(
    "mirrors", read_copy, result_key="copies", mode=ForEachMode.FIRST_SUCCESS, reducer_class=keep_winner
)

verify_page = workflow("verify_page").for_each(
    "mirrors", check_copy, result_key="copies", mode=ForEachMode.QUORUM, quorum=2, reducer_class=list_witnesses
)
