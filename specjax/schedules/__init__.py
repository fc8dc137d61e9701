"""Schedules decide how many tokens each row drafts in a round."""

from specjax.schedules.acceptance import AcceptanceLength
from specjax.schedules.base import Schedule
from specjax.schedules.entropy import EntropyLength
from specjax.schedules.fixed import FixedLength

__all__ = ["AcceptanceLength", "EntropyLength", "FixedLength", "Schedule"]
