from django.contrib import admin
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.urls import path

from benchmarks.site import flows


@transaction.atomic
def dispatch(request: HttpRequest) -> HttpResponse:
    state = {"branches": 3, "sleep": 0, "ids": list(range(int(request.POST.get("ids", 0))))}
    return HttpResponse(flows.PLAIN.dispatch(state, idempotency_key=request.POST.get("key")).pk)


@transaction.atomic
def nothing(request: HttpRequest) -> HttpResponse:
    return HttpResponse(0)


urlpatterns = [path("admin/", admin.site.urls), path("dispatch/", dispatch), path("nothing/", nothing)]
