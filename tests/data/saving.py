"""Writes records in each container, as other programs do."""

import csv
import gzip
import io
import json
import zipfile

import pyarrow
import pyarrow.parquet


def lines(records):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in records)


def table(records, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list({key: 0 for each in records for key in each}), delimiter=delimiter)
    writer.writeheader()
    for each in records:
        writer.writerow(
            {key: cell if isinstance(cell, str) else json.dumps(cell) for key, cell in each.items()}
        )
    return text.getvalue()


def parquet(records):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(records)), file)
    return file.getvalue()


def zipped(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def halves(records):
    middle = len(records) // 2
    return {"a.jsonl": lines(records[:middle]), "b.parquet": parquet(records[middle:]), "README.md": "Notes"}


# By the name that reads it, what makes the content of its first part: text, bytes, or a folder's files.
CONTAINERS = {
    "lines.jsonl": lines,
    "array.json": json.dumps,
    "indented-array.json": lambda records: json.dumps(records, indent=2),
    "objects.json": lambda records: "\n".join(json.dumps(each, indent=2) for each in records),
    "table.parquet": parquet,
    "table.csv": table,
    "table.tsv": lambda records: table(records, "\t"),
    "lines.jsonl.gz": lambda records: gzip.compress(lines(records).encode(), 1),
    "table.csv.gz": lambda records: gzip.compress(table(records).encode(), 1),
    "table.parquet.gz": lambda records: gzip.compress(parquet(records), 1),
    "member.zip/data/rows.jsonl": lambda records: zipped({"data/rows.jsonl": lines(records)}),
    "whole.zip": lambda records: zipped(halves(records)),
    "folder": halves,
}


def write(path, content):
    if isinstance(content, dict):
        for name, each in content.items():
            write(path / name, each)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def save(folder, name, records):
    write(folder / name.partition("/")[0], CONTAINERS[name](records))
    return str(folder / name)
