"""PyTorch's modules and parameters inside a module of plait's, which saves and loads them too."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from plait._base import Array
from plait.saving.internal import KeptElsewhere, with_layout_of


def torch_classes() -> tuple[type, ...]:
    """A program that has not imported PyTorch holds nothing of it."""
    layers = sys.modules.get("torch.nn")
    return (layers.Module, layers.Parameter) if layers else ()


def is_wrapper(value: object) -> bool:
    """Whether `plait.torch.wrap` made it."""
    is_ours = f"{type(value).__module__}.".startswith("plait.torch.")
    return is_ours and isinstance(value, torch_classes()) and "_model" in vars(value)


def torch_parts(held: Mapping[str, Any]) -> dict[str, KeptElsewhere]:
    """Of all that a module holds, by path, the outermost of those that are PyTorch's."""
    kinds, ours = torch_classes(), set(map(id, held.values()))
    found = {path: one for path, one in held.items() if isinstance(one, kinds)}
    modules: list[Any] = [one for one in found.values() if isinstance(one, kinds[0])]
    inner = {id(part) for one in modules for part in [*one.children(), *one.parameters()]}
    # A layer may refer to a model that wraps it, which is no part of the layer.
    outer = {id(one) for one in modules if not ours.isdisjoint(_wrapped_by(one))}
    left_out = inner | outer
    return {path: _TorchPart(path, one) for path, one in found.items() if id(one) not in left_out}


def _wrapped_by(module: Any) -> set[int]:
    """The ids of the models that `plait.torch.wrap` has put into it."""
    return {id(one._model) for one in module.modules() if is_wrapper(one)}


class _TorchPart(KeptElsewhere):
    def __init__(self, path: str, part: Any) -> None:
        self._path, self._part = path, part

    @property
    def _stored_suffixes(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(self._tensors())

    def _tensors(self) -> dict[str, Any]:
        if not hasattr(self._part, "state_dict"):
            return {"": self._part.detach()}
        return {f".{name}": tensor for name, tensor in self._part.state_dict().items()}

    def _stored_arrays(self) -> dict[str, Array]:
        arrays, torch = {}, sys.modules["torch"]
        for suffix, tensor in self._tensors().items():
            if not isinstance(tensor, torch.Tensor):
                raise TypeError(
                    f"[state_dict] expected PyTorch's tensors, got a {type(tensor).__name__} at "
                    f"{self._path}{suffix}; keep that module outside the model, and use torch.save"
                )
            dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
            arrays[suffix] = tensor.to("cpu", dtype, copy=True).numpy()
            arrays[suffix].flags.writeable = False
        return arrays

    def _prepare_load(self, arrays: Mapping[str, Array]) -> Callable[[], None]:
        tensors, torch = self._tensors(), sys.modules["torch"]
        for suffix, array in arrays.items():
            if array.shape != (shape := tuple(tensors[suffix].shape)):
                raise ValueError(
                    f"[load] expected {self._path}{suffix} of shape {shape}, got {array.shape}"
                )
        state = {suffix[1:]: torch.from_numpy(np.array(array)) for suffix, array in arrays.items()}
        if "" in state:
            return lambda: tensors[""].copy_(state[""])
        return lambda: self._part.load_state_dict(with_layout_of(self._part.state_dict(), state))
