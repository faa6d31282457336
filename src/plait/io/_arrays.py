"""Safetensors files, with a format version and a checksum in their metadata."""

import json
import os
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from plait.io._atomic import replacing

FORMAT_VERSION = "1"


def write_arrays(
    path: str | os.PathLike[str],
    arrays: Mapping[str, NDArray[Any]],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write a safetensors file as `plait.save` does: atomically, with a checksum of the arrays.

    The same arrays and metadata always give the same bytes.
    """
    if "__metadata__" in arrays:
        raise ValueError("[save] expected any name but __metadata__, which safetensors reserves")
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    ours = {"plait_format": FORMAT_VERSION, "plait_crc32": _checksum(contiguous)}
    data = safetensors.numpy.save(contiguous, {**(metadata or {}), **ours})
    # The library writes the metadata in a random order. Its header follows eight bytes of length.
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.dumps(json.loads(data[8:end]), sort_keys=True, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with replacing(path) as file:
        file.writelines([len(header).to_bytes(8, "little"), header, memoryview(data)[end:]])


def read_arrays(path: str | os.PathLike[str]) -> tuple[dict[str, NDArray[Any]], dict[str, str]]:
    """The arrays and the metadata of a safetensors file, from plait or from another library.

    A damaged file raises `ValueError`.
    """
    name = os.fspath(path)
    open(name, "rb").close()  # For the system's own error: missing, a folder, forbidden.
    try:
        with safetensors.safe_open(name, framework="numpy") as file:
            metadata = file.metadata() or {}
            version = metadata.get("plait_format", FORMAT_VERSION)
            if version != FORMAT_VERSION:
                raise ValueError(
                    f"[load] expected format {FORMAT_VERSION}, got {version!r} in {name}; "
                    "a newer plait wrote it"
                )
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise ValueError(
            f"[load] expected a whole safetensors file of NumPy's dtypes, got {name}: {error}"
        ) from None
    if "plait_crc32" in metadata and (found := _checksum(arrays)) != metadata["plait_crc32"]:
        raise ValueError(
            f"[load] expected checksum {metadata['plait_crc32']}, got {found}: {name} is damaged"
        )
    return arrays, metadata


def _checksum(arrays: Mapping[str, NDArray[Any]]) -> str:
    """It covers the dtypes too, since one wrong letter would turn floats into integers."""
    checksum = 0
    for _, array in sorted(arrays.items()):
        checksum = zlib.crc32(array.dtype.name.encode(), checksum)
        checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
    return f"{checksum:08x}"
