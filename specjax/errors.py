"""What specjax raises for a problem its user can fix."""

import importlib.util


class SpecjaxError(ValueError):
    """A bad option, model, file or request. The message is one line: the cause, then the remedy."""


class TooLong(SpecjaxError):
    """A prompt that does not fit the context."""


def require_extra(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise SpecjaxError(f"this command needs {missing[0]}; install specjax with its extra, as '.[{extra}]'")
