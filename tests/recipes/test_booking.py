import threading

from django_queuety import retry_workflow
from django_queuety.models import Workflow
from django_queuety.testing import drain
from tests.support import wait_until
from tests.support.waiting import PATIENCE

PAGE = "docs/recipes/booking.md"


class Hotels:
    """Each books a room, unless it is `full`. Then `mute` waits for the caller to hang up, and `broken` says 500."""

    def __init__(self, together=1):
        self.bookings, self.released, self.is_releasing = {}, [], True
        self.all_asked = threading.Barrier(together)

    def __call__(self, request, body):
        hotel = request.path.split("/")[1]
        if request.command == "DELETE":
            if not self.is_releasing:
                return 503, None, {}
            self.bookings.pop(request.path, None)
            self.released.append(hotel)
            return 200, None, {}
        if hotel != "full":
            self.bookings[request.path] = hotel
        self.all_asked.wait(PATIENCE)
        if hotel == "mute":
            request.rfile.read(1)
            return None
        return {"full": 409, "broken": 500}.get(hotel, 200), {"room": f"{hotel} 12"}, {}


def start(recipe, url, *names):
    return recipe.workflows.start_booking([f"{url}/{name}" for name in names], "2030-05-01")


def test_under_a_worker_only_the_winners_room_stays_booked(install, serve):
    hotels, recipe = Hotels(together=3), install()
    run = start(recipe, serve(hotels), "mute", "east", "west")
    recipe.worker()
    winner = run.wait(PATIENCE).state["hotel"].rpartition("/")[2]
    wait_until(lambda: Workflow.objects.get().undo_status == "done")
    assert run.state["room"] == f"{winner} 12" and list(hotels.bookings.values()) == [winner]
    assert sorted([*hotels.released, winner]) == ["east", "mute", "west"]


def test_with_no_winner_a_room_that_was_booked_in_silence_is_released(install, serve):
    hotels = Hotels()
    run = start(install(), serve(hotels), "full", "broken", "full")
    drain()
    assert (run.wait(0).status, run.undo_status, hotels.bookings) == ("failed", "done", {})
    assert sorted(hotels.released) == ["broken", "full", "full"]


def test_a_release_that_fails_is_retried_and_the_room_is_kept(install, serve):
    hotels = Hotels(together=3)
    hotels.is_releasing, run = False, start(install(), serve(hotels), "mute", "east", "mute")
    drain()
    assert (run.wait(0).status, run.undo_status, len(hotels.bookings)) == ("completed", "failed", 3)
    hotels.is_releasing = True
    retry_workflow(run)
    drain()
    assert (run.wait(0).undo_status, list(hotels.bookings.values())) == ("done", ["east"])
