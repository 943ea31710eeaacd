"""The admin. Django imports this package only if its own admin is installed."""

from typing import Any

from django.contrib import admin

from django_queuety.admin.approvals import ApprovalAdmin
from django_queuety.admin.jobs import JobAdmin
from django_queuety.admin.runs import WorkflowAdmin
from django_queuety.admin.steps import StepAdmin
from django_queuety.admin.workers import WorkerAdmin
from django_queuety.models import Approval, Job, Step, Worker, Workflow

__all__ = ["ApprovalAdmin", "JobAdmin", "StepAdmin", "WorkerAdmin", "WorkflowAdmin", "register"]

_ADMINS: dict[Any, Any] = {
    Workflow: WorkflowAdmin,
    Step: StepAdmin,
    Job: JobAdmin,
    Worker: WorkerAdmin,
    Approval: ApprovalAdmin,
}


def register(site: admin.AdminSite) -> None:
    """Add the pages to a site. A model that the site already has keeps its own admin."""
    for model, pages in _ADMINS.items():
        if not site.is_registered(model):
            site.register(model, pages)


register(admin.site)
