"""Durable workflows with dynamic fan-out, on the database you already have."""

from django_queuety.api import (
    approve_workflow,
    asend_event,
    cancel_workflow,
    pause_workflow,
    reject_workflow,
    resume_workflow,
    retry_workflow,
    send_event,
    wake_workflow,
)
from django_queuety.builder import WorkflowBuilder, workflow
from django_queuety.codec import register_type
from django_queuety.context import current_job
from django_queuety.definition.handlers import FailureHandler, ItemHandler, ItemUndo, Reducer, StepHandler, StepUndo
from django_queuety.definition.options import ForEachOptions, ParallelOptions, StepOptions
from django_queuety.exceptions import (
    DefinitionError,
    InvalidTransition,
    PermanentError,
    QueuetyError,
    RetryAfter,
    SerializationError,
)
from django_queuety.vocabulary import ForEachMode

__all__ = [
    "DefinitionError",
    "FailureHandler",
    "ForEachMode",
    "ForEachOptions",
    "InvalidTransition",
    "ItemHandler",
    "ItemUndo",
    "ParallelOptions",
    "PermanentError",
    "QueuetyError",
    "Reducer",
    "RetryAfter",
    "SerializationError",
    "StepHandler",
    "StepOptions",
    "StepUndo",
    "WorkflowBuilder",
    "approve_workflow",
    "asend_event",
    "cancel_workflow",
    "current_job",
    "pause_workflow",
    "register_type",
    "reject_workflow",
    "resume_workflow",
    "retry_workflow",
    "send_event",
    "wake_workflow",
    "workflow",
]
