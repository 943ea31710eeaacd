from argparse import ArgumentParser, Namespace

from django.core.management.base import CommandError
from django.template.defaultfilters import pluralize

from django_queuety.management import arguments
from django_queuety.management.subcommands.base import Subcommand
from django_queuety.management.terminal import Terminal
from django_queuety.reports.queues import taking_work
from django_queuety.reports.workers import live_fleet


class Health(Subcommand):
    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("--queues", type=arguments.names, metavar="A,B", help="Each of these queues must have a live worker.")
        add("--host", help="Count only the workers on the machine or container with this host name.")

    def run(self, options: Namespace, out: Terminal) -> None:
        fleet = taking_work(live_fleet(), options.host)
        workers = fleet.workers
        unserved = [queue for queue in options.queues or () if not fleet.serving(queue)]
        troubled = {str(worker): worker.trouble for worker in workers if worker.trouble}
        if options.json:
            is_healthy = bool(workers and not unserved and not troubled)
            answer = {"healthy": is_healthy, "workers": len(workers), "unserved": unserved}
            out.json(answer | ({"troubled": troubled} if troubled else {}))
        where = "" if options.host is None else f" on {options.host}"
        for name, trouble in troubled.items():
            raise CommandError(f"Worker {name} cannot record results: {trouble}")
        if unserved:
            queues = ", ".join(map(repr, unserved))
            raise CommandError(f"No live worker{where} serves the queue{pluralize(unserved)} {queues}.")
        if not workers:
            raise CommandError(f"There is no live worker{where}. Start one with `manage.py queuety_worker`.")
        if not options.json:
            out.note(f"Healthy: {len(workers)} live worker{pluralize(workers)}{where}.")
