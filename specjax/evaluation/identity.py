"""Digests of what a run reads, so that it is resumed only on the same files."""

import hashlib
import json
from pathlib import Path

from specjax.evaluation.grid import Grid
from specjax.models.json_files import Json
from specjax.networks.folder import open_drafter
from specjax.utils.files import read_text


def digests(grid: Grid) -> Json:
    """Hashes the data, models and code of a run.

    A calibration counts as a model, since it decides what a sparse method reads.
    """
    variants = grid.methods.values()
    sources = dict.fromkeys([grid.target, *(each.draft_model for each in variants if each.draft_model)])
    drafters = dict.fromkeys(each.drafter for each in variants if each.drafter)
    calibrations = dict.fromkeys(filter(None, (each.settings.get("calibration") for each in variants)))
    decoders = dict.fromkeys(each.decoder for each in variants if each.decoder)
    return {
        "rows": [each.digest() for each in grid.datasets],
        "prompts": digest(json.dumps(grid.datasets[0].reader.templates, sort_keys=True)),
        "models": {source.checkpoint.name: source.checkpoint.digest() for source in sources}
        | {name: open_drafter(name).digest() for name in drafters}
        | {name: digest(read_text(Path(name).expanduser())) for name in calibrations},
    } | ({"decoders": {each.name: each.digest() for each in decoders}} if decoders else {})


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
