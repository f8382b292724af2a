"""torch's tensors as the bytes of a field and back. torch is imported only when it is needed."""

import io
import pickle
import sys
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from shards.checks import from_extra
from shards.format.arrays import as_array, check_size

_ALONE = "__tensor__"  # The name under which a single tensor is stored in `safetensors`.


def encode_pickle(value: Any) -> bytes:
    """Any value as a pickle."""
    return pickle.dumps(_without_parents(value))


def encode_pth(value: Any) -> bytes:
    """Any value as `torch.save` writes it."""
    import_module("torch").save(_without_parents(value), file := io.BytesIO())
    return file.getvalue()


def decode_pth(data: bytes) -> Any:
    """The inverse of `encode_pth`. It can run code."""
    return import_module("torch").load(io.BytesIO(data), weights_only=False)


def encode_safetensors(value: Any) -> bytes:
    """A tensor or an array, or a dict of them. Unlike `npy`, this holds bfloat16."""
    named = value if isinstance(value, Mapping) else {_ALONE: value}
    if not any(hasattr(each, "detach") for each in named.values()):
        plain = {name: as_array(each).copy("C") for name, each in named.items()}
        return from_extra("safetensors.numpy", "formats").save(plain)
    torch, own = import_module("torch"), {}
    for name, each in named.items():
        check_size(each)
        tensor = torch.as_tensor(each).detach().cpu()
        own[name] = tensor.clone(memory_format=torch.contiguous_format)
    return from_extra("safetensors.torch", "formats").save(own)


def decode_safetensors(data: bytes) -> Any:
    """A dict of tensors, or the one tensor that was stored alone."""
    named = from_extra("safetensors.torch", "formats").load(data)
    return named[_ALONE] if named.keys() == {_ALONE} else named


def _without_parents(value: Any, inside: frozenset[int] = frozenset()) -> Any:
    """A view of a tensor, such as one row, would be pickled with all of its parent's memory."""
    torch = sys.modules.get("torch")
    if torch is None or id(value) in inside:
        return value
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        check_size(value)
        if value.untyped_storage().nbytes() > value.nbytes:
            return value.detach().clone().requires_grad_(value.requires_grad)
    elif isinstance(value, dict | list | tuple):
        old = list(value.values() if isinstance(value, dict) else value)
        new = [_without_parents(each, inside | {id(value)}) for each in old]
        if any(after is not before for after, before in zip(new, old, strict=True)):
            if isinstance(value, dict):
                (value := value.copy()).update(zip(list(value), new, strict=True))
                return value
            return getattr(value, "_make", type(value))(new)
    return value
