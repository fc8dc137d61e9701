"""Schedules decide how many tokens each row drafts in a round."""

from specjax.schedules.base import Schedule
from specjax.schedules.fixed import FixedLength

__all__ = ["FixedLength", "Schedule"]
