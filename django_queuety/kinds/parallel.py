"""`parallel`: one job for each handler. Their dicts are merged into the state, in the order of the handlers."""

from django_queuety.definition.options import PARALLEL_OPTIONS
from django_queuety.kinds.base import Kind, register


class Parallel(Kind):
    name = "parallel"
    options = PARALLEL_OPTIONS
    fans_out = True


PARALLEL = register(Parallel())
