"""The one exception that specjax raises for a problem its user can fix."""

import importlib.util


class SpecjaxError(ValueError):
    """A bad option, model, file or request. The message is one line: the cause, then the remedy."""


def require_extra(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise SpecjaxError(f"this command needs {missing[0]}; install specjax with its extra, as '.[{extra}]'")
