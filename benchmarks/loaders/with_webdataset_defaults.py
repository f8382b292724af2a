"""webdataset on tars as its writer leaves them by default, with a PAX header for each member."""

from functools import partial

from benchmarks.loaders import with_webdataset

write_small = partial(with_webdataset.write_small, mtime=None)
small = with_webdataset.small
