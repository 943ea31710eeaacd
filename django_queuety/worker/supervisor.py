"""Keeping the children alive and fed, and accounting for every job that one was given."""

import logging
import selectors
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

from django_queuety.engine.messages import Branch, Claim, End, Failure, LeaseKey, Outcome, StepView
from django_queuety.exceptions import QueuetyError
from django_queuety.units import SECOND, monotonic_us, to_us
from django_queuety.vocabulary import Pool
from django_queuety.worker import janitor, timeouts
from django_queuety.worker.allotment import SLOT
from django_queuety.worker.capacity import Room
from django_queuety.worker.channel import Packed
from django_queuety.worker.config import WorkerConfig
from django_queuety.worker.lease_part import LeasePart
from django_queuety.worker.log import counted
from django_queuety.worker.placement import divide
from django_queuety.worker.process import ChildProcess
from django_queuety.worker.slots import JobKey
from django_queuety.worker.stalls import Blocked, Blocker

logger = logging.getLogger("django_queuety")

_ROUND_US = SECOND // 4
_RESPAWN_US = SECOND  # After a child that died before it was ready.
_SOLO_IDLE_US = 2 * SECOND


class Supervisor:
    def __init__(
        self, config: WorkerConfig, selector: selectors.BaseSelector, report: Callable[[LeasePart, list[Outcome]], None]
    ) -> None:
        self.children: list[ChildProcess] = []
        self.started = False  # Its first children have all become ready.
        self.gained_room = False
        self.closed = False  # It starts nothing more. A signal handler may set this, ahead of `close`.
        self._config = config
        self._selector = selector
        self._report = report
        self._suspects: deque[tuple[LeasePart, Branch]] = deque()  # Each waits for a process of its own.
        self._next_round_us = 0
        self._spawn_after_us = 0
        self._janitor = subprocess.Popen(
            [sys.executable, "-P", janitor.__file__], stdin=subprocess.PIPE, bufsize=0, start_new_session=True
        )

    def parts(self) -> Iterator[LeasePart]:
        for child in self.children:
            yield from child.parts.values()
        for part, _ in self._suspects:
            yield part

    def step_ids(self) -> set[int]:
        return {part.key.step_id for part in self.parts()}

    def blockers(self) -> list[Blocker]:
        """The jobs that were running in each process that has stopped answering."""
        found = []
        for child in self.children:
            jobs = child.slots.taken().keys() & set(child.jobs()) if child.stalled else set()
            for key, index in jobs:
                step, since = child.parts[key].assignment, child.slots.pulse_us.value
                job = step.workflow_id, step.step_id, step.name, index, step.plan.handler(index).path
                found.append(Blocker(*job, child.pid, Blocked.PROCESS, since, len(jobs) == 1))
        return found

    def room(self) -> Room:
        slots = {
            pool: count * sum(child.serves(pool) for child in self.children)
            for pool, count in self._config.slots.items()
        }
        used = {pool: sum(child.load(pool) for child in self.children if not child.stalled) for pool in slots}
        for part, _ in self._suspects:
            used[part.pool] += part.load
        left = sum(child.jobs_left or 0 for child in self.children if child.serves(Pool.THREAD))
        return Room(slots, used, left if self._config.max_jobs else None, self.step_ids())

    def place(self, leases: list[Claim], costs: Mapping[int, int]) -> None:
        """Spread new leases over the children that have most room. `costs` has each step's cost of one job."""
        present, now = self.step_ids(), monotonic_us()
        for lease in leases:
            step_id, cost = lease.key.step_id, costs[lease.key.step_id]
            deadline = None if lease.deadline_in_us is None else now + lease.deadline_in_us
            whole = LeasePart(lease.assignment, lease.key, lease.assignment.plan.pool, cost, deadline, set())
            urgent = cost == SLOT or (step_id not in present and len(lease.branches) * cost <= SLOT)
            self._place(whole, lease.branches, isolated=lease.isolated, urgent=urgent)

    def _place(self, part: LeasePart, branches: list[Branch], *, isolated: bool, urgent: bool) -> None:
        if self.closed:
            self._end(part, [branch[0] for branch in branches], End.RETURNED)
            return
        if isolated:
            self._suspects += [(part.with_only([branch]), branch) for branch in branches]
            return
        for child, count in divide(part, len(branches), self.children).items():
            child.give(part, branches[:count], monotonic_us(), urgent=urgent)
            branches = branches[count:]
        self._end(part, [branch[0] for branch in branches], End.RETURNED)

    def apply(self, views: Mapping[int, StepView], worker: int) -> None:
        """Call back the jobs that may no longer start, and cancel those whose lease is gone."""
        now, ended = monotonic_us(), {step_id for step_id, view in views.items() if view.ended}
        for child in self.children:
            for (step_id, token), part in child.parts.items():
                if (view := views.get(step_id)) and not view.allows(token, worker):
                    child.recall(part, revoke=view.owners.get(token) != worker)
            child.forget(ended, now)
        self._release_suspects(lambda key: key[0] in views and not views[key[0]].allows(key[1], worker))

    def revoke_expired(self) -> None:
        """Stop the atomic jobs that have passed their step's deadline, without waiting for the database to say so."""
        now = monotonic_us()
        for child in self.children:
            for part in child.parts.values():
                if part.assignment.plan.atomic and part.deadline_us is not None and part.deadline_us < now:
                    child.recall(part, revoke=True)

    def tend(self) -> None:
        """Look after the children, and send them what has gathered."""
        now = monotonic_us()
        for child in list(self.children):
            self._tend_child(child, now)
        if now >= self._next_round_us:
            self._next_round_us = now + _ROUND_US
            for child in list(self.children):
                self._inspect(child, now)
        if not self.closed:
            self._replenish(now)
        self.send()

    def send(self) -> None:
        for child in self.children:
            child.send()
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if child.channel.backlog else 0)
            self._selector.modify(child.channel.socket, events, child)

    def hear(self, child: ChildProcess) -> None:
        """Its socket is ready."""
        child.channel.flush()
        if not self._read(child):
            self._bury(child)

    def close(self) -> None:
        """Start nothing more."""
        self.closed = True
        self._release_suspects(lambda key: True)
        for child in self.children:
            self._retire(child)

    def kill_all(self) -> None:
        for child in list(self.children):
            self._kill(child)

    def dismiss_janitor(self) -> None:
        self._janitor.communicate()

    def _read(self, child: ChildProcess) -> bool:
        messages = child.channel.receive()
        for verb, *arguments in messages or ():
            getattr(self, f"_on_{verb}")(child, *arguments)
        return messages is not None

    def _on_ready(self, child: ChildProcess) -> None:
        child.ready = self.gained_room = True
        self.started = self.started or all(other.ready for other in self.children)

    def _on_results(self, child: ChildProcess, reports: dict[LeaseKey, list[Packed]]) -> None:
        child.active_us = monotonic_us()
        for key, packed in reports.items():
            part, outcomes = child.parts[key], list(map(Outcome._make, packed))
            child.note_outcomes(outcomes)
            if child.overdue:
                outcomes = [outcome for outcome in outcomes if not self._hold(child, (key, outcome[0]), outcome)]
            part.pending.difference_update([outcome[0] for outcome in outcomes])
            if not part.pending:
                del child.parts[key]
            self._report(part, outcomes)

    def _hold(self, child: ChildProcess, job: JobKey, outcome: Outcome) -> bool:
        """An overdue job has not stopped while something that it started may still be running."""
        if job not in child.overdue:
            return False
        if outcome[1] not in (End.FAILED, End.FROZEN) or not child.has_subprocesses():
            del child.overdue[job]
            if not child.overdue:
                child.kill_at_us = None  # It has stopped by itself, so its neighbours may take their time.
            return False
        child.overdue[job].verdict = child.overdue[job].verdict or (End(outcome[1]), outcome[2])
        self._condemn(child)
        return True

    def _on_interrupted(self, child: ChildProcess, job: JobKey, verdict: tuple[End, Failure] | None) -> None:
        if job in child.overdue and verdict:
            child.overdue[job].verdict = verdict
        elif job in child.overdue and not child.overdue[job].verdict:
            del child.overdue[job]  # It ended just before; its result is on the way.

    def _tend_child(self, child: ChildProcess, now: int) -> None:
        was_stalled = child.stalled
        child.feel_pulse(now)
        self.gained_room = self.gained_room or was_stalled > child.stalled
        child.reweigh(now)
        timeouts.interrupt_overdue(child, now)
        if timeouts.is_frozen(child, now):
            logger.warning(
                "Process %s does not answer, and is killed: a handler holds the GIL or blocks the loop.", child.pid
            )
            return self._kill(child, lambda how: timeouts.after_freeze(child))
        if timeouts.must_be_killed(child, now):
            self._condemn(child)
        if child.kill_at_us and (now >= child.kill_at_us or child.has_only_overdue()):
            return self._kill(child)
        if not child.retiring and child.is_spent():
            self._retire(child, f"it has been given {self._config.max_jobs:,} jobs", recall=False)
        if child.retiring and not child.parts:
            self._kill(child, patience=1 if child.ready else 0)
        return None

    def _inspect(self, child: ChildProcess, now: int) -> None:
        """The checks that cost a system call."""
        limit = self._config.max_memory_mb
        if not child.is_alive():  # Its socket stays open if it forked first.
            self._bury(child)
        elif limit and child.used and (size := child.memory_mb()) > limit:
            self._retire(child, f"it uses {size:.0f} MB")
        elif child.solo and not child.parts and not self._suspects and now - child.active_us > _SOLO_IDLE_US:
            self._retire(child)
        else:
            child.forget(set(), now)

    def _replenish(self, now: int) -> None:
        solos = [child for child in self.children if child.solo and not child.retiring]
        for child in solos:
            if self._suspects and child.ready and not child.parts:
                part, branch = self._suspects.popleft()
                child.give(part, [branch], now, urgent=True)
        if now >= self._spawn_after_us:
            regular = sum(not child.solo and not child.retiring for child in self.children)
            wanted = len(self._suspects) - sum(not child.ready for child in solos)
            for solo in [False] * (self._config.processes - regular) + [True] * min(
                wanted, self._config.processes - len(solos)
            ):
                self._spawn(now, solo=solo)

    def _spawn(self, now: int, *, solo: bool) -> None:
        try:
            child = ChildProcess(self._config, solo=solo, now=now)
        except OSError as error:
            self._failed_to_start(f"could not be started: {error}")
            return
        self._tell_janitor(f"+{child.pid}")
        self._selector.register(child.channel.socket, selectors.EVENT_READ, child)
        self.children.append(child)

    def _failed_to_start(self, how: str) -> None:
        if self.closed:  # The signal may have reached it too, while it was still in the worker's process group.
            return
        if not self.started:
            raise QueuetyError(f"A worker process {how} before it was ready.")
        logger.error("A worker process %s before it was ready. Trying again.", how)
        self._spawn_after_us = monotonic_us() + _RESPAWN_US

    def _retire(self, child: ChildProcess, reason: str = "", *, recall: bool = True) -> None:
        if reason and not child.retiring:
            logger.info("Replacing process %s once its jobs have ended: %s.", child.pid, reason)
        if recall:
            for part in child.parts.values():
                child.recall(part, revoke=part.revoked)
        if not child.retiring:
            child.retiring = True
            child.outbox.append(("retire",))

    def _condemn(self, child: ChildProcess) -> None:
        if child.kill_at_us is None:
            child.kill_at_us = monotonic_us() + to_us(self._config.grace)
            self._retire(child, "a job in it is overdue")

    def _bury(self, child: ChildProcess) -> None:
        """It died by itself. Only the jobs that it had started are suspects; if it had started none, all are."""

        def blame(how: str) -> dict[JobKey, tuple[End, Failure]]:
            if not child.ready:
                self._failed_to_start(how)
                return {}
            jobs = set(child.jobs())
            suspects = jobs & child.slots.taken().keys() or jobs
            logger.warning(
                "Process %s %s with %s. Starting another.", child.pid, how, counted(len(suspects), "running job")
            )
            return dict.fromkeys(suspects, (End.CRASHED, Failure("WorkerLost", f"Its process {how}.")))

        self._kill(child, blame, patience=0.1)

    def _kill(
        self,
        child: ChildProcess,
        blame: Callable[[str], dict[JobKey, tuple[End, Failure]]] | None = None,
        patience: float = 0,
    ) -> None:
        """End a child. Its overdue jobs have timed out, and the blameless rest is handed back."""
        how = child.stop(patience)
        self._tell_janitor(f"-{child.pid}")
        self._selector.unregister(child.channel.socket)
        self.children.remove(child)
        while child.channel.has_unread() and self._read(child):
            pass
        child.channel.socket.close()
        ends = blame(how) if blame else {}
        ends |= {job: entry.verdict for job, entry in child.overdue.items() if entry.verdict}
        for key, part in child.parts.items():
            for index in sorted(part.pending):
                self._end(part, [index], *ends.get((key, index), (End.RETURNED, None)))

    def _release_suspects(self, unwanted: Callable[[LeaseKey], bool]) -> None:
        for _ in range(len(self._suspects)):
            part, branch = self._suspects.popleft()
            if unwanted(part.key):
                self._end(part, [branch[0]], End.RETURNED)
            else:
                self._suspects.append((part, branch))

    def _end(self, part: LeasePart, indexes: list[int], end: End, failure: Failure | None = None) -> None:
        if indexes:
            now = monotonic_us()
            self._report(part, [Outcome(index, end, failure, finished_us=now) for index in indexes])

    def _tell_janitor(self, line: str) -> None:
        assert self._janitor.stdin is not None
        with suppress(OSError):
            self._janitor.stdin.write(f"{line}\n".encode())
