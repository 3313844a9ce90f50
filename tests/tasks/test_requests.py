from types import SimpleNamespace

import pytest

from regrow.tasks import requests


def test_latencies_are_summarised_by_interpolated_percentiles():
    expected = {"mean": 50.5, "min": 1, "max": 100, "p50": 50.5, "p99": 99.01, "p99.9": 99.901}
    assert requests.latency_summary(range(1, 101)) == pytest.approx(expected)


def test_the_time_between_requests_does_not_count(monkeypatch):
    stopwatch, clock = requests.Stopwatch(), iter([10.0, 10.5, 99.0, 100.5])
    monkeypatch.setattr(requests, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    for count in (8, 2):
        with stopwatch.request(count, "questions"):
            pass
    report = stopwatch.report()
    assert report["questions_per_second"] == 5
    assert (report["latency_ms"]["min"], report["latency_ms"]["max"]) == (500, 1500)
