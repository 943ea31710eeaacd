"""The handler of a signal's job."""

import inspect
import json
import logging

from asgiref.sync import async_to_sync
from django.apps import apps

from django_queuety import db, signals
from django_queuety.engine.messages import Task
from django_queuety.runner.failures import describe, for_log

logger = logging.getLogger("django_queuety")


def deliver(task: Task, index: int) -> None:
    """Call the receivers that branch `index` stands for. The first also takes those that no branch names."""
    signal, details = signals.BY_NAME[task.name], json.loads(task.argument)
    names = details.pop("receivers")
    receivers = [
        (name, receiver)
        for name, receiver in signal.named_receivers()
        if name == names[index] or (index == 0 and name not in names)
    ]
    sender = apps.get_model("django_queuety", "Workflow")
    for name, receiver in receivers:
        run = sender.objects.filter(pk=task.workflow_id).first()
        if run is None:
            return
        arguments = details | {"step": run.steps.get(pk=details["step"])} if "step" in details else details
        if inspect.iscoroutinefunction(receiver):
            run.state  # noqa: B018 - loaded here, because async code could not.
            receiver = async_to_sync(receiver)
        try:
            receiver(signal=signal, sender=sender, workflow=run, **arguments)
        except (Exception, SystemExit) as error:
            if db.borrow().is_outage(error):
                raise
            trace = for_log(describe(error))
            logger.error("Receiver %s of %s raised, for run %s.%s", name, task.name, run.pk, trace)
