"""The `queuety_worker` command's processes, threads and time.

The parent is the `coordinator`. It runs no handler, so none can delay its heartbeat. It has the one
bookkeeping connection, and a `supervisor` feeds its claims to `child` processes, which the `roster`
has from `launch`. They speak the `protocol`, and the `ledger` reports each job's end.
"""
