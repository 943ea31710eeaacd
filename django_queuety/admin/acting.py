"""Doing one thing to one run on a user's behalf."""

from collections.abc import Callable
from typing import Any

from django.db import OperationalError, transaction
from django.http import HttpRequest
from django.utils.translation import gettext as _

from django_queuety import db
from django_queuety.admin import staleness
from django_queuety.admin.base import ReadOnlyAdmin
from django_queuety.exceptions import DefinitionError, InvalidTransition
from django_queuety.models import Workflow
from django_queuety.reports.rows import light_runs
from django_queuety.vocabulary import Hold


def act(
    admin: ReadOnlyAdmin[Any], request: HttpRequest, run: Workflow, call: Callable[[int], object], line: str
) -> str:
    """Call it with the run's id, in a transaction of its own with its line of history. Returns why not, or nothing."""
    try:
        with transaction.atomic(db.alias()):
            if stale := staleness.refusal(request, light_runs().select_for_update(no_key=True).get(pk=run.pk)):
                return stale
            call(run.pk)
            admin.log_change(request, run, line)
    except (InvalidTransition, Workflow.DoesNotExist):
        # The exception's own text may quote the run's error, which is users' data.
        is_going = run.hold == Hold.DELETION
        why = _("it is partly deleted.") if is_going else _("someone else changed it just now.")
    except DefinitionError as error:
        why = str(error) if admin.viewer(request).sees_data else _("a handler's config() is not valid.")
    except OperationalError as error:
        if not db.borrow().is_contention(error):
            raise
        why = _("the database is busy. Try again.")
    else:
        return ""
    return staleness.unchanged(run, why)
