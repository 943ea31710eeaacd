"""A project that serves its own admin site and not Django's default."""

from django.contrib.admin import AdminSite
from django.urls import path

from django_queuety.admin import register

site = AdminSite(name="ops")
register(site)

urlpatterns = [path("ops/", site.urls)]
