"""Programs that the tests run in processes of their own, most of them on several ranks."""

# Imported after a process group is made, it would keep that alive.
import torch.distributed.nn  # noqa: F401
