"""Feeding the children, and deciding when one has to go. The roster has the processes, and the ledger their jobs."""

import logging
import selectors
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from django_queuety.blockers import Blocker
from django_queuety.engine.messages import Branch, End, Failure, Lease, LeaseKey, StepView
from django_queuety.units import SECOND, monotonic_us, to_us
from django_queuety.worker import placement, timeouts
from django_queuety.worker.allotment import SLOT
from django_queuety.worker.capacity import Room
from django_queuety.worker.channel import Garbled
from django_queuety.worker.config import WorkerConfig
from django_queuety.worker.lease_part import LeasePart
from django_queuety.worker.ledger import Ledger, Report
from django_queuety.worker.log import counted
from django_queuety.worker.process import ChildProcess
from django_queuety.worker.protocol import Interrupted, LoopBlocked, Ready, Results, Retire, Spoiled, Verdict
from django_queuety.worker.roster import Roster
from django_queuety.worker.stalls import StallLog, blockers_in

logger = logging.getLogger("django_queuety")

_ROUND_US = SECOND // 4
_SOLO_IDLE_US = 2 * SECOND
_SPARE_IDLE_US = 10 * SECOND  # A handler that blocks now and then should not cost a new process each time.
_DYING_SECONDS = 0.1  # A child's socket closes a moment before its exit status can be read.


class _Suspect(NamedTuple):
    """A job that waits for a process of its own."""

    part: LeasePart
    branch: Branch


class Supervisor:
    def __init__(self, config: WorkerConfig, selector: selectors.BaseSelector, report: Report) -> None:
        self.roster = Roster(config, selector)
        self.gained_room = False
        self._config = config
        self._ledger = Ledger(report)
        self._stall_log = StallLog()
        self._suspects: deque[_Suspect] = deque()
        self._next_round_us = monotonic_us()

    def parts(self) -> Iterator[LeasePart]:
        for child in self.roster.children:
            yield from child.parts.values()
        for suspect in self._suspects:
            yield suspect.part

    def step_ids(self) -> set[int]:
        return {part.key.step_id for part in self.parts()}

    def blockers(self) -> list[Blocker]:
        """The jobs that are blocking an event loop or a whole process now."""
        return [blocker for child in self.roster.children for blocker in blockers_in(child)]

    def room(self) -> Room:
        return placement.room(self._config, self.roster.children, [suspect.part for suspect in self._suspects])

    def place(self, leases: list[Lease], costs: Mapping[int, int]) -> None:
        """Spread new leases over the children that have most room. `costs` has each step's cost of one job."""
        present, now = self.step_ids(), monotonic_us()
        for lease in leases:
            key, branches = lease.key, lease.branches
            cost = costs[key.step_id]
            deadline = None if lease.deadline_in_us is None else now + lease.deadline_in_us
            whole = LeasePart(lease.assignment, key, lease.assignment.plan.pool, cost, deadline, set())
            if lease.isolated and not self.roster.closed:
                self._suspects += [_Suspect(whole.with_only([branch]), branch) for branch in branches]
                continue
            urgent = cost == SLOT or (key.step_id not in present and len(branches) * cost <= SLOT)
            children = [] if self.roster.closed else self.roster.children
            for child, count in placement.divide(whole, len(branches), children).items():
                child.give(whole, branches[:count], monotonic_us(), urgent=urgent)
                branches = branches[count:]
            self._ledger.hand_back(whole, [branch.index for branch in branches])

    def apply(self, views: Mapping[int, StepView], worker: int) -> None:
        """Call back the jobs that may no longer start, and cancel those whose lease is gone."""
        now, ended = monotonic_us(), {step_id for step_id, view in views.items() if view.ended}

        def is_unwanted(key: LeaseKey) -> bool:
            return key.step_id in views and not views[key.step_id].allows(key.token, worker)

        for child in self.roster.children:
            for key, part in child.parts.items():
                if is_unwanted(key):
                    timeouts.recall(child, part, now, revoke=views[key.step_id].owners.get(key.token) != worker)
            child.forget(ended, now)
        self._release_suspects(is_unwanted)

    def revoke_expired(self) -> None:
        """Stop the atomic jobs that have passed their step's deadline, without waiting for the database to say so."""
        now = monotonic_us()
        for child in self.roster.children:
            for part in child.parts.values():
                if part.assignment.plan.atomic and part.deadline_us is not None and part.deadline_us < now:
                    timeouts.recall(child, part, now, revoke=True)

    def tend(self) -> None:
        """Look after the children, and send them what has gathered."""
        now = monotonic_us()
        for child in list(self.roster.children):
            self._tend_child(child, now)
        if now >= self._next_round_us:
            self._next_round_us = now + _ROUND_US
            for child in list(self.roster.children):
                self._inspect(child, now)
        self.roster.see_out(now)
        self._seat_suspects(now)
        self.roster.replenish(now, len(self._suspects))
        self.send()

    def send(self) -> None:
        self.roster.send()

    def hear(self, child: ChildProcess) -> None:
        """Its socket is ready."""
        child.channel.flush()
        try:
            if not self._read(child):
                self._bury(child)
        except Garbled:
            self._bury(child, "was killed for writing to the worker's own socket")

    def close(self) -> None:
        """Start nothing more."""
        self.roster.closed = True
        self._release_suspects(lambda key: True)
        for child in self.roster.children:
            self._retire(child)

    def kill_busy(self) -> None:
        """Hand back every job. The children that have none may still run their exit hooks."""
        for child in list(self.roster.children):
            if child.parts:
                self._kill(child)

    def kill_all(self) -> None:
        for child in list(self.roster.children):
            self._kill(child)
        self.roster.kill_leavers()

    def _read(self, child: ChildProcess) -> bool:
        """False once the child's end of the socket has closed."""
        is_open = child.channel.read()
        while answers := child.channel.take():
            for answer in answers:
                self._take(child, answer)
        return is_open

    def _take(self, child: ChildProcess, answer: object) -> None:
        match answer:
            case Results():
                child.active_us = monotonic_us()
                self._ledger.take_results(child, answer)
            case Ready():
                self.roster.note_ready(child)
                self.gained_room = True
            case Interrupted():
                timeouts.take_answer(child, answer)
            case LoopBlocked():
                child.loop_report = answer
                self._ledger.take_back_blocked(child, answer)
            case Spoiled():
                self._retire(child, answer.reason)
            case _:
                raise Garbled

    def _tend_child(self, child: ChildProcess, now: int) -> None:
        stall = child.stall
        child.feel_pulse(now)
        self.gained_room = self.gained_room or child.stall is not stall
        child.reprice(now)
        timeouts.interrupt_overdue(child, now)
        if timeouts.is_frozen(child, now):
            logger.warning(
                "Process %s does not answer, and is killed: a handler holds the GIL or blocks the loop.", child.pid
            )
            self._end_process(child)
            self._ledger.close_account(child, timeouts.after_freeze(child))
            return
        if child.kill_at_us is None and timeouts.must_be_killed(child, now):
            child.kill_at_us = now + to_us(self._config.grace)
            self._retire(child, "a job in it is overdue")
        if child.kill_at_us is not None and (now >= child.kill_at_us or child.has_only_overdue()):
            self._kill(child)
            return
        if not child.retiring and child.is_spent():
            self._retire(child, f"it has been given {self._config.max_jobs:,} jobs", recall=False)
        if child.retiring and not child.ready:
            self._kill(child)
        elif child.retiring and not child.parts:
            self.roster.dismiss(child, now)

    def _inspect(self, child: ChildProcess, now: int) -> None:
        """The checks that are too dear for every turn of the loop."""
        if not child.is_alive():  # Its socket stays open if a library forked without telling Python.
            self._bury(child)
            return
        self._ledger.take_back_late(child, now)
        self._stall_log.write(child, now)
        child.forget(set(), now)
        limit = self._config.max_memory_mb
        if limit and child.used and (size := child.memory_mb()) > limit:
            self._retire(child, f"it uses {size:.0f} MB")
        elif self._is_needless(child, now):
            self._retire(child)

    def _is_needless(self, child: ChildProcess, now: int) -> bool:
        if child.parts or not child.ready:
            return False
        if child.solo:
            return not self._suspects and now - child.active_us > _SOLO_IDLE_US
        return child.spare and now - child.active_us > _SPARE_IDLE_US

    def _seat_suspects(self, now: int) -> None:
        for child in self.roster.solos():
            if self._suspects and child.ready and not child.parts and not self.roster.closed:
                suspect = self._suspects.popleft()
                child.give(suspect.part, [suspect.branch], now, urgent=True)

    def _release_suspects(self, is_unwanted: Callable[[LeaseKey], bool]) -> None:
        for suspect in [suspect for suspect in self._suspects if is_unwanted(suspect.part.key)]:
            self._suspects.remove(suspect)
            self._ledger.hand_back(suspect.part, suspect.part.pending)

    def _retire(self, child: ChildProcess, reason: str = "", *, recall: bool = True) -> None:
        if reason and not child.retiring:
            logger.info("Replacing process %s once its jobs have ended: %s.", child.pid, reason)
        if recall:
            for part in child.parts.values():
                child.recall(part, revoke=part.revoked)
        if not child.retiring:
            child.retiring = True
            child.outbox.append(Retire())

    def _bury(self, child: ChildProcess, cause: str | None = None) -> None:
        """It died by itself. Only the jobs that it had started are suspects; if it had started none, all are."""
        child.wait(_DYING_SECONDS)
        status = self._end_process(child)
        how = cause or status
        if not child.ready:
            self.roster.failed_to_start(how)
            return
        suspects = child.in_slots() or list(child.jobs())
        logger.warning(
            "Process %s %s with %s. Starting another.", child.pid, how, counted(len(suspects), "running job")
        )
        lost = Verdict(End.CRASHED, Failure("WorkerLost", f"Its process {how}."))
        self._ledger.close_account(child, dict.fromkeys(suspects, lost))

    def _kill(self, child: ChildProcess) -> None:
        self._end_process(child)
        self._ledger.close_account(child, {})

    def _end_process(self, child: ChildProcess) -> str:
        """Kill it, and take what it had sent. Says how it ended."""
        how = self.roster.kill(child)
        with child.channel.socket, suppress(Garbled):
            while child.channel.has_unread() and self._read(child):
                pass
        return how
