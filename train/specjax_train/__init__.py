"""The trainer behind `specjax train`. This package is internal."""
