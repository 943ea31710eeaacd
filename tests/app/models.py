from django.db import models


class Account(models.Model):
    name = models.CharField(max_length=100)
    balance = models.IntegerField(default=0)


class Entry(models.Model):
    account = models.ForeignKey(Account, models.CASCADE, related_name="entries")
    amount = models.IntegerField()
    key = models.CharField(max_length=255, blank=True)  # Not unique, so that a repeated write shows.


class SignalRecord(models.Model):
    """One delivery of one signal."""

    signal = models.CharField(max_length=32)  # Such as "workflow_completed".
    workflow_id = models.BigIntegerField()
    status = models.CharField(max_length=16)  # The run's, as the receiver saw it.
    step = models.CharField(max_length=255, blank=True)
    error = models.TextField(blank=True)
    pid = models.IntegerField()

    class Meta:
        ordering = ("id",)
