"""Prints Markdown tables a row at a time, so that a run which is cut short keeps what it has measured."""


def print_header(*headings: object) -> None:
    print_row(*headings)
    print("|---" * len(headings) + "|", flush=True)


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
