"""The kinds of step, one in each file. `base.Kind` says what a kind decides.

Every module of this package is imported here, and each registers its own kind. So a new kind needs no line elsewhere,
apart from the builder method that adds it to a workflow.
"""

import pkgutil
from importlib import import_module

from django_queuety.kinds.base import UNKNOWN, Kind, Output, Role, every, named

__all__ = ["UNKNOWN", "Kind", "Output", "Role", "choices", "every", "named"]

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")


def choices() -> list[tuple[str, object]]:
    """For `Step.kind`. A migration refers to this function, so a new kind needs no migration."""
    return [(kind.name, kind.label or kind.name) for kind in every()]
