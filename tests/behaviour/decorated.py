"""Handlers behind the decorators that projects use. Each adds its own name to the state."""

import functools

from asgiref.sync import async_to_sync, sync_to_async
from django_tasks import task

from django_queuety.models import Workflow


def with_wraps(function):
    return functools.wraps(function)(lambda state: function(state))


def without_wraps(function):
    return lambda state: function(state)


class CallableTask:
    """As Celery's: calling it runs the function, and it has no `__qualname__`."""

    def __init__(self, function):
        self.run = self.__wrapped__ = function

    def __call__(self, *arguments):
        return self.run(*arguments)


class EnqueuingTask:
    """As Huey's: calling it sends the function to another queue."""

    def __init__(self, function):
        self.func = function

    def __call__(self, *arguments):
        raise AssertionError("enqueued")


@task()
def django_task(state):
    return {"django_task": True}


@task()
async def async_django_task(state):
    return {"async_django_task": True}


@sync_to_async
def made_async(state):
    return {"made_async": Workflow.objects.exists()}


@async_to_sync
async def made_sync(state):
    return {"made_sync": await Workflow.objects.aexists()}


@with_wraps
def wrapped(state):
    return {"wrapped": True}


@without_wraps
def nameless(state):
    return {"nameless": True}


@CallableTask
def callable_task(state):
    return {"callable_task": True}


@CallableTask
def task_body(state):
    return {"task_body": True}


@EnqueuingTask
def enqueuing_task(state):
    return {"enqueuing_task": True}


class MethodMadeAsync:
    @sync_to_async
    def handle(self, state):
        return {"method_made_async": Workflow.objects.exists()}


class MethodMadeSync:
    @async_to_sync
    async def handle(self, state):
        return {"method_made_sync": True}


RUNNABLE = [
    django_task.func,
    async_django_task.func,
    made_async,
    made_sync,
    wrapped,
    nameless,
    callable_task,
    task_body.run,
    enqueuing_task.func,
    MethodMadeAsync,
    MethodMadeSync,
]


@functools.lru_cache
def cached(state): ...


@sync_to_async
def takes_too_much(state, other): ...


@task(takes_context=True)
def takes_context(context, state): ...


def plain(state, size=1): ...


async def plain_async(state): ...


class Plain:
    def config(self):
        return {"max_attempts": 1}

    def handle(self, state): ...


bound = functools.partial(plain, size=2)
assigned = lambda state: None  # noqa: E731
