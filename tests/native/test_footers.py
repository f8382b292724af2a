"""The core finds a Parquet footer's chunks as the Python path does, also if it is damaged."""

import pyarrow.parquet as pq

from tests.native import fuzz_footers
from tests.native.fuzz_footers import found_in, parquet_file, row_groups_of
from tests.native.paths import on_both_paths


def test_both_paths_agree_with_pyarrow():
    file = parquet_file(5, True)
    ours, python = on_both_paths(found_in, row_groups_of(file), 3)
    (_, (*_, last)), _ = ours
    theirs = pq.read_metadata(file).row_group(1).column(2)
    assert ours == python and last[:3] == (4, 1, theirs.num_values) and last[-1] == 1
    assert last[4:7] == (
        theirs.total_compressed_size,
        theirs.data_page_offset,
        theirs.dictionary_page_offset,
    )


def test_a_damaged_footer_gives_the_same_chunks_or_none_on_both_paths():
    assert set(map(fuzz_footers.case, range(1000))) == {"read", "refused"}
