"""Read code for people: what the admin and `manage.py queuety` say about runs. It writes nothing.

Every function makes a number of queries, and reads a number of bytes, that no run's size changes.
Start at `runs.run_report`. Users' text comes back as it is stored: escape it for the page or the terminal.
"""
