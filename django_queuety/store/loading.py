"""What `loaddata` needs besides its own rows, when the tables are not empty.

It overwrites the rows that the dump holds and leaves all others. A row that is left must not stand where a loaded run,
or a new one, is going to write.
"""

from typing import Any

from django.db import IntegrityError
from django.db.models import QuerySet
from django.db.models.signals import pre_save

from django_queuety import db, job_ids
from django_queuety.models import Attempt, Job, Step, Tombstone, Workflow
from django_queuety.store.prune import sweep


def connect() -> None:
    for model in (Workflow, Step, Job, Attempt):
        pre_save.connect(_make_room, sender=model)


def _make_room(instance: object, raw: bool, using: str, **kwargs: Any) -> None:
    if not raw:
        return
    # A load turns the sequences back, so the ids of pruned steps will be used again.
    if using == db.alias() and Tombstone.every.using(using).exists():
        for _ in sweep(db.borrow()):
            pass
    if isinstance(instance, Workflow):
        _refuse_stranger(Workflow.objects.using(using).filter(pk=instance.pk).exclude(uid=instance.uid))
        # The run may have gone on since the dump. It will make these steps again.
        Step.every.using(using).filter(workflow=instance.pk, number__gte=instance.step_count).delete()
    elif isinstance(instance, Step):
        _refuse_stranger(Step.every.using(using).filter(pk=instance.pk).exclude(workflow=instance.workflow_id))
        later = (instance.job_id(instance.expanded), job_ids.last_of(instance.pk))
        Attempt.objects.using(using).filter(job__id__range=later).delete()
        Job.objects.using(using).filter(id__range=later).delete()


def _refuse_stranger(others: QuerySet[Any]) -> None:
    """Overwriting a row of another run would mix the two runs' steps and results."""
    if others.exists():
        raise IntegrityError("its id belongs to another run here. Delete this database's runs before loading others.")
