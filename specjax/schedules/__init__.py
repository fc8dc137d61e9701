"""Schedules decide how many tokens each row drafts in a round."""

from specjax.schedules.acceptance import AcceptanceLength
from specjax.schedules.entropy import EntropyLength
from specjax.schedules.lookup import LookupLength
from specjax.schedules.measured import MeasuredLength
from specjax.schedules.streamed import StreamedLength

__all__ = ["AcceptanceLength", "EntropyLength", "LookupLength", "MeasuredLength", "StreamedLength"]
