"""The parts of `manage.py queuety`."""
