"""Programs that the tests run in processes of their own, most of them on several ranks."""

# Import it early, or it keeps the process group from ending.
import torch.distributed.nn  # noqa: F401
