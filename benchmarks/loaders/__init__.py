"""One module for each loader. It has those of these functions that the loader can do.

`write_small(count, dst)` and `write_photos(folder, dst)` write a dataset. `small`, `batches`,
`jpegs` and `crops` take its path or URL, shuffle it, and yield how many samples each step gave.
`rows` reads single rows in random order. `resume` goes on from nine tenths of an epoch of
`batches`.
"""

WORKERS = 2
SMALL_BATCH = 256
CROP_BATCH = 64
SIDE = 224
