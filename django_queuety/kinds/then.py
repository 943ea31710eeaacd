"""`then`: one job, whose dict is merged into the state."""

from django_queuety.kinds.base import Kind, register


class Then(Kind):
    name = "then"


THEN = register(Then())
