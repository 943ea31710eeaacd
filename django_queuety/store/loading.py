"""What `loaddata` needs besides its own rows, when the tables are not empty.

It overwrites the rows that the dump holds and leaves all others. A row that is left must not stand where a loaded run,
or a new one, is going to write, and must not tell a loaded run of things that came after the dump.
"""

from typing import Any

from django.db import IntegrityError
from django.db.models import QuerySet
from django.db.models.signals import pre_save

from django_queuety import db, job_ids
from django_queuety.models import Attempt, Event, InboxEntry, Job, Step, Tombstone, Workflow
from django_queuety.store.prune import BATCH_RUNS, erase, sweep
from django_queuety.vocabulary import PARKED


def connect() -> None:
    for model in (Workflow, Step, Job, Attempt, InboxEntry, Event):
        pre_save.connect(_make_room, sender=model)


def _make_room(instance: object, raw: bool, using: str, **kwargs: Any) -> None:
    if not raw:
        return
    # A load turns the sequences back, so the ids of pruned steps will be used again.
    if using == db.alias() and Tombstone.every.using(using).exists():
        for _ in sweep(db.borrow()):
            pass
    if isinstance(instance, Workflow):
        _take_run_back(instance, using)
    elif isinstance(instance, Step):
        _take_step_back(instance, using)
    elif isinstance(instance, InboxEntry | Event):
        same_id = type(instance).objects.using(using).filter(pk=instance.pk)
        _refuse_stranger(same_id.exclude(workflow=instance.workflow_id))


def _take_run_back(run: Workflow, using: str) -> None:
    """The run may have gone on since the dump. It will make its later steps and children again."""
    runs = Workflow.objects.using(using)
    _refuse_stranger(runs.filter(pk=run.pk).exclude(uid=run.uid))
    if run.parent_job_id is not None:
        successors = runs.filter(parent_job_id=run.parent_job_id).exclude(pk=run.pk)
        _refuse_stranger(successors.exclude(parent=run.parent_id))
        _erase_subtrees(successors)
    later_steps = Step.every.using(using).filter(workflow=run.pk, number__gte=run.step_count)
    for step in later_steps.filter(pool=PARKED).only("pk"):
        _erase_subtrees(runs.filter(parent_job_id__range=step.job_ids))
    later_steps.delete()
    # A dump lists these after the runs, so those that it holds come back.
    for model in (InboxEntry, Event):
        model.objects.using(using).filter(workflow=run.pk).delete()


def _take_step_back(step: Step, using: str) -> None:
    _refuse_stranger(Step.every.using(using).filter(pk=step.pk).exclude(workflow=step.workflow_id))
    last = job_ids.last_of(step.pk)
    Attempt.objects.using(using).filter(step=step.pk).delete()  # Those that the dump holds come after the steps.
    Job.objects.using(using).filter(id__range=(step.job_id(step.expanded), last)).delete()
    if step.is_parked:
        _erase_subtrees(Workflow.objects.using(using).filter(parent_job_id__range=(step.job_id(step.next_index), last)))


def _erase_subtrees(children: QuerySet[Workflow]) -> None:
    while ids := list(children.values_list("pk", flat=True)[:BATCH_RUNS]):
        _erase_subtrees(Workflow.objects.using(children.db).filter(parent__in=ids))
        erase(ids, children.db)


def _refuse_stranger(others: QuerySet[Any]) -> None:
    """Overwriting a row of another run would mix the two runs' steps and results."""
    if others.exists():
        raise IntegrityError("its id belongs to another run here. Delete this database's runs before loading others.")
