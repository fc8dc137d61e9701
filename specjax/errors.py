"""The one exception that specjax raises for a problem its user can fix."""


class SpecjaxError(ValueError):
    """A bad option, model, file or request. The message is one line: the cause, then the remedy."""
