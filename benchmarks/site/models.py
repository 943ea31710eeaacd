from django.db import models


class Credit(models.Model):
    """The write of an atomic branch. Nothing here is unique, so a repeated write would show."""

    amount = models.BigIntegerField()

    def __str__(self) -> str:
        return str(self.amount)
