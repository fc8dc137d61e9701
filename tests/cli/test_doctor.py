import dataclasses

import jax
import pytest

from specjax.diagnostics import devices
from specjax_kernels import Backend


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    monkeypatch.setattr(devices, "problem_size", lambda backend: (256, 1))


def test_doctor_checks_every_kernel_of_the_backend_in_use(cli):
    outcome = cli("doctor", "--json")
    (found,) = outcome.rows
    assert (outcome.status, found["backend"]) == (0, jax.default_backend())
    assert all(check["error"] < 0.015 and check["gigabytes_per_second"] > 0 for check in found["checks"])
    assert [check["kernel"] for check in found["checks"]][4:] == [
        "attention with scores",
        "top positions",
        "int8 attention",
        "matmul",
        "int4 matmul",
        "FP8 matmul",
    ]
    assert [found["backends"][name] == "available" for name in ("cpu", "gpu", "tpu")].count(True) == 1


@dataclasses.dataclass(frozen=True)
class SkipsAPage(Backend):
    def attend(self, q, pool, rows, **options):
        return super().attend(q, pool, dataclasses.replace(rows, lengths=rows.lengths - 16), **options)

    def top_positions(self, scores, lengths, counts, size):
        return super().top_positions(scores, lengths - 16, counts, size)


def test_doctor_fails_on_a_wrong_kernel(cli, monkeypatch):
    monkeypatch.setattr(devices, "parse_backend", lambda name: SkipsAPage())
    outcome = cli("doctor")
    assert (outcome.status, outcome.out.count("WRONG"), outcome.out.count(" ok ")) == (1, 6, 4)
