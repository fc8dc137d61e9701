"""Schedules decide how many tokens each row drafts in a round."""

from specjax.core.fixed_length import FixedLength
from specjax.core.schedule import Schedule
from specjax.schedules.acceptance import AcceptanceLength
from specjax.schedules.entropy import EntropyLength

__all__ = ["AcceptanceLength", "EntropyLength", "FixedLength", "Schedule"]
