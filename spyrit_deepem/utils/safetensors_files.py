"""The container of checkpoints and priors: safetensors, with versioned JSON metadata."""

import json
from pathlib import Path
from typing import Any, TypeAlias

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from spyrit_deepem.utils.files import PathLike, write_atomically
from spyrit_deepem.utils.formats import FORMAT_VERSIONS, check_format_version

#: A decoded JSON object.
JsonObject: TypeAlias = dict[str, Any]
_METADATA_KEY = "spyrit_deepem"


def select_tensors(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the tensors whose names start with ``prefix``, without that prefix."""
    return {
        name.removeprefix(prefix): value
        for name, value in tensors.items()
        if name.startswith(prefix)
    }


def write_tensor_file(
    path: PathLike,
    format_name: str,
    metadata: JsonObject,
    tensors: dict[str, Tensor],
    overwrite: bool,
) -> None:
    """Write ``tensors`` and ``metadata`` atomically, in the newest version of ``format_name``.

    Args:
        path: The destination.
        format_name: A key of ``FORMAT_VERSIONS``.
        metadata: The JSON values to store beside the format name and version.
        tensors: The tensors, by name.
        overwrite: Whether an existing file may be replaced.

    Raises:
        FileExistsError: If ``path`` exists and ``overwrite`` is false.
    """
    header = {"format": format_name, "version": FORMAT_VERSIONS[format_name], **metadata}
    # safetensors rejects tensors that share memory.
    copies = {name: value.detach().cpu().contiguous().clone() for name, value in tensors.items()}
    file_metadata = {_METADATA_KEY: json.dumps(header)}
    with write_atomically(path, overwrite) as temporary_path:
        temporary_path.write_bytes(save(copies, file_metadata))


def read_tensor_file(path: PathLike, format_name: str) -> tuple[JsonObject, dict[str, Tensor]]:
    """Read the metadata and the tensors of a file, without executing any code from it.

    Args:
        path: The file.
        format_name: The expected format, a key of ``FORMAT_VERSIONS``.

    Raises:
        FileNotFoundError: If ``path`` is not a file.
        ValueError: If the file is corrupt, or of another format or an unsupported version.
    """
    if not Path(path).is_file():
        raise FileNotFoundError(f"{format_name} file {path} does not exist")
    try:
        with safe_open(path, "pt") as file:
            file_metadata = file.metadata() or {}
            metadata = json.loads(file_metadata[_METADATA_KEY])
            actual_format = metadata["format"]
            version = metadata["version"]
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is not a spyrit_deepem {format_name}, or is corrupt: {error}"
        ) from None
    if actual_format != format_name:
        raise ValueError(f"{path} contains a {actual_format}; expected a {format_name}")
    try:
        check_format_version(format_name, version)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return metadata, tensors
