from pathlib import Path

import pytest

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/expected.json"))


@pytest.fixture(scope="module", params=RELEASES, ids=lambda path: path.name)
def release(request):
    """The folder that scripts/record_release.py wrote for one release. Nothing in it may ever change."""
    return request.param
