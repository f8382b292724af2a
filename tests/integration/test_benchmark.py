"""What the benchmark rests on: the estimate of an epoch that is cut off, and the report."""

import pytest

from benchmarks import reporting
from benchmarks.measuring import estimated_seconds


def test_a_loader_that_is_cut_off_pays_for_its_start_only_once():
    # Three seconds to the first batch, and then 100 samples a second.
    steady = [(3 + second, 100 + 100 * second) for second in range(5)]
    assert estimated_seconds(steady, 1100) == pytest.approx(13)
    # Two slow seconds are not taken for the rate of the rest.
    warming = [(1, 10), (2, 20), (3, 30), (4, 130), (5, 230)]
    assert estimated_seconds(warming, 1230) == pytest.approx(15)


def test_the_report_joins_the_parts_and_names_one_that_failed():
    def entry(**own):
        return {"setting": {"scale": 1}, "seconds": 30} | own

    crops = {"shardstream": {"rounds": [1000, 1804.0, 9000]}, "dali": 902, "litdata": 600.4}
    report = reporting.markdown(
        {
            "photos": entry(figures={reporting.RATES: {"Crops": crops}}),
            "small": entry(figures={reporting.RATES: {"Texts": {"shardstream": 12345.6}}}),
            "s3": entry(error="no server"),
        }
    )
    assert report.startswith(
        "| Samples a second | shardstream | DALI | litdata | Over the fastest peer |\n"
        "| --- | --: | --: | --: | --: |\n"
        "| Crops | 1,800 | 902 | 600 | 2.00 |\n"
        "| Texts | 12,300 |  |  |  |\n"
    )
    assert "s3 FAILED: no server" in report
