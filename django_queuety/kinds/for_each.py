"""`for_each`: one job for each item of a list in the state. Their outcomes make the step's aggregate."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from django_queuety import codec, conf, signals
from django_queuety.codec import Entries, aggregates
from django_queuety.codec.aggregates import BranchFailure
from django_queuety.definition.handlers import Signature
from django_queuety.definition.options import FOR_EACH_OPTIONS
from django_queuety.definition.plan import StepPlan
from django_queuety.exceptions import SerializationError
from django_queuety.kinds.base import CannotOpen, Kind, Outcomes, Output, Settlement, register

if TYPE_CHECKING:
    from django_queuety.models import Step
    from django_queuety.runner.work import Work
    from django_queuety.store.rows import LockedStep

# Up to this size an aggregate is copied into the state, which saves every later reader the queries.
_INLINE_BRANCHES = 100
_INLINE_BYTES = 64 * 1024


class ForEach(Kind):
    name = "for_each"
    options = FOR_EACH_OPTIONS
    signature = Signature("handle_item", ("state", "item", "index"))
    output = Output.VALUE
    fans_out = True
    aggregates = True
    has_items = True

    def count_branches(self, plan: StepPlan, state: Entries) -> int:
        value = state.get(codec.encode(plan.settings["items_key"]))
        if value is None:
            keys = ", ".join(repr(codec.show(key))[:60] for key in list(state)[:20])
            raise CannotOpen(f"{_source(plan)} is missing. The state has {keys or 'no keys'}.")
        count = codec.count_items(value)
        if count is None:
            raise CannotOpen(f"{_source(plan)} must be a list, but is {codec.describe(value)}.")
        total, limit = -(-count // (plan.options.batch_size or 1)), conf.get().MAX_ITEMS
        if total > limit:
            raise CannotOpen(
                f"{_source(plan)} has {count:,} items, which make more branches than MAX_ITEMS ({limit:,})."
            )
        return total

    def items(self, step: "LockedStep", first: int, stop: int) -> list[str]:
        size = step.batch_size or 1
        items = step.run.contents.items(step.plan.settings["items_key"]).between(first * size, stop * size)
        if step.batch_size is None:
            return items
        return [f"[{','.join(items[start : start + size])}]" for start in range(0, len(items), size)]

    def arguments(self, work: "Work", index: int, item: str) -> tuple[Any, ...]:
        return work.shared_state, codec.decode(item), index

    def needs_outcomes(self, step: "LockedStep") -> bool:
        """Only an aggregate that is copied into the state does."""
        is_small = step.succeeded + step.failed <= _INLINE_BRANCHES and step.result_bytes <= _INLINE_BYTES
        return is_small and not step.streams

    def settle(self, step: "LockedStep", outcomes: Outcomes) -> Settlement:
        key = codec.encode(step.plan.result_key)
        return Settlement({key: self._aggregate(step, key, outcomes)}, signal=signals.for_each_settled)

    def _aggregate(self, step: "LockedStep", key: str, outcomes: Outcomes) -> str:
        """A copy if that is small and the state has room for it, or else a reference to the step."""
        if self.needs_outcomes(step):
            winner_id = None if step.winner_index is None else step.job_id(step.winner_index)
            winner = [result for result in outcomes.results if result.job_id == winner_id]
            copy = aggregates.write(step, winner, outcomes.results, outcomes.failures)
            with suppress(SerializationError):
                codec.check_size(step.run.contents.state | {key: copy})
                return copy
        return aggregates.reference(step.id)

    def explain(self, step: "LockedStep", first: BranchFailure | None) -> str:
        if first is None:
            return f"it needs {step.plan.needed:,} to succeed, but {_source(step.plan)} makes {step.total:,} branches."
        return super().explain(step, first)

    def variant(self, step: "Step") -> str:
        return f"{step.mode} {step.quorum:,}" if step.quorum else step.mode


def _source(plan: StepPlan) -> str:
    return f"state[{plan.settings['items_key']!r}]"


FOR_EACH = register(ForEach())
