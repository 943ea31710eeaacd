from tests.support import wait_until
from tests.support.waiting import PATIENCE

PAGE = "docs/recipes/swap-index.md"
ARTICLES = 650


class Search:
    def __init__(self):
        self.indexes, self.live, self.strays, self.refuse_swap = {}, None, [], False

    def __call__(self, request, body):
        match request.command, *request.path.split("/")[1:]:
            case "PUT", "indexes", name:
                self.indexes.setdefault(name, {})
            case "DELETE", "indexes", name:
                self.indexes.pop(name, None)
            case "POST", "indexes", name, "documents":
                if name not in self.indexes:
                    self.strays.append(name)
                if not all(document["title"] for document in body):
                    return 422, "no title", {}
                self.indexes[name].update({document["id"]: document["title"] for document in body})
            case "PUT", "aliases", _:
                self.live = body["index"]
        return 409 if self.refuse_swap and body == {"index": self.live} else 200, {"index": self.live}, {}


def test_a_new_index_is_swapped_in_on_success_and_dropped_on_failure(install, serve):
    search = Search()
    recipe = install(SEARCH_URL=serve(search))
    articles, start = recipe.models.Article.objects, recipe.workflows.start_rebuild
    articles.bulk_create(articles.model(title=n) for n in range(ARTICLES))

    def fail():
        run = start().wait(PATIENCE)
        wait_until(lambda: run.steps(manager="every").filter(kind="on_failure", status="succeeded").exists())
        return run

    first = start()
    assert start() == first
    recipe.worker()
    assert (first.wait(PATIENCE).error, search.live) == ("", f"articles-{first.pk}")
    built = {search.live: dict(articles.values_list("id", "title"))}
    assert search.indexes == built

    articles.filter(title="150").update(title="")
    assert "no title" in fail().error
    assert (search.indexes, search.live, search.strays) == (built, f"articles-{first.pk}", [])

    # The swap takes effect, and is answered with an error.
    articles.filter(title="").delete()
    search.refuse_swap = True
    assert f"articles-{fail().pk}" == search.live
    assert len(search.indexes[search.live]) == ARTICLES - 1
