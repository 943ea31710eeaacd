"""Fields whose values come back from `dumpdata` and `loaddata` exactly, in every format.

To a migration each is the Django field that it extends, because it stores the same column.
"""

import json
import re
from typing import TYPE_CHECKING, Any

from django.db import models

_QUOTED = "queuety-quoted:"  # In a dump, the rest of such a value is a JSON string.
# XML refuses control characters and rewrites carriage returns. YAML takes some of the others for line breaks.
_FRAGILE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


class _ExactText(models.Field):
    """Text that some format would change is quoted in a dump. All other text is written as it is."""

    def value_to_string(self, obj: models.Model) -> str:
        text = super().value_to_string(obj)
        # Django strips the ends of what it reads from XML.
        if _FRAGILE.search(text) or text != text.strip() or text.startswith(_QUOTED):
            return _QUOTED + json.dumps(text)
        return text

    def to_python(self, value: Any) -> Any:
        if isinstance(value, str) and value.startswith(_QUOTED):
            return json.loads(value.removeprefix(_QUOTED))
        return super().to_python(value)

    def get_prep_value(self, value: Any) -> Any:
        """Django would call `to_python` here too, but what is saved or searched for does not come from a dump."""
        return value if isinstance(value, str) else super().get_prep_value(value)


class _CharField(_ExactText, models.CharField):
    def deconstruct(self) -> Any:
        name, _, arguments, options = super().deconstruct()
        return name, "django.db.models.CharField", arguments, options


class _TextField(_ExactText, models.TextField):
    def deconstruct(self) -> Any:
        name, _, arguments, options = super().deconstruct()
        return name, "django.db.models.TextField", arguments, options


class _DateTimeField(models.DateTimeField):
    """It gives serializers text, because the JSON ones would cut a `datetime` to milliseconds."""

    def value_from_object(self, obj: models.Model) -> Any:
        moment: Any = super().value_from_object(obj)
        return None if moment is None else moment.isoformat()

    def value_to_string(self, obj: models.Model) -> str:
        return self.value_from_object(obj) or ""

    def deconstruct(self) -> Any:
        name, _, arguments, options = super().deconstruct()
        return name, "django.db.models.DateTimeField", arguments, options


if TYPE_CHECKING:  # Type checkers know what Django's own fields hold, and these hold the same.
    from django.db.models import CharField as ExactCharField
    from django.db.models import DateTimeField as ExactDateTimeField
    from django.db.models import TextField as ExactTextField
else:
    ExactCharField, ExactDateTimeField, ExactTextField = _CharField, _DateTimeField, _TextField

__all__ = ["ExactCharField", "ExactDateTimeField", "ExactTextField"]
