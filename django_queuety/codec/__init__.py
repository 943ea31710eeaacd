"""Stored values: Python data to ASCII JSON text and back."""

from django_queuety.codec.frozen import freeze
from django_queuety.codec.reading import decode
from django_queuety.codec.registry import register_type
from django_queuety.codec.showing import show
from django_queuety.codec.state import (
    Entries,
    Items,
    as_entry,
    as_value,
    check_size,
    count_items,
    describe,
    encode_state,
    join_state,
    split_state,
)
from django_queuety.codec.writing import LazyList, encode

__all__ = [
    "Entries",
    "Items",
    "LazyList",
    "as_entry",
    "as_value",
    "check_size",
    "count_items",
    "decode",
    "describe",
    "encode",
    "encode_state",
    "freeze",
    "join_state",
    "register_type",
    "show",
    "split_state",
]
