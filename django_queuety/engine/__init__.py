"""What happens to a run next. Every change to a run, a step or a job is decided here.

A run's `Workflow` row is the one lock for the run, its steps and its jobs. Every transition locks it, changes rows in
memory (`store.changes.Changes`), and writes them in a few set-based statements.

The lock order is run, step, jobs, gate. A worker waits for a run's lock only while it holds no other, and an atomic
handler never waits for an engine lock, so the engine cannot be part of a deadlock.

To follow a branch, read `start`, `tick`, `claim`, `record` and `advance`, in that order.
"""
