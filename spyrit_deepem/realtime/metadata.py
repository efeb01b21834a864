"""The patterns and the model of a graph, as text in the metadata of its file."""

import base64
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from spyrit_deepem.acquisition.scan import Acquisition
from spyrit_deepem.io.scans.native import save_scan
from spyrit_deepem.io.scans.reading import read
from spyrit_deepem.networks.checkpoint import BUILT_IN_MODELS, Checkpoint, load_model
from spyrit_deepem.networks.model import Model
from spyrit_deepem.utils.files import PathLike

#: The keys of the metadata. The last two hold files in base64, which have their own versions.
_MODEL_NAME, _SCAN_FILE, _CHECKPOINT_FILE = "model", "scan.npz", "model.safetensors"


def encode_metadata(scan: Acquisition, model: PathLike | Model) -> dict[str, str]:
    """Store the patterns and the layout of ``scan``, and the name or the weights of ``model``."""
    with TemporaryDirectory() as directory:
        save_scan(scan, Path(directory, _SCAN_FILE))
        if model not in BUILT_IN_MODELS:
            Checkpoint(load_model(model)).save(Path(directory, _CHECKPOINT_FILE))
        paths = Path(directory).iterdir()
        files = {path.name: base64.b64encode(path.read_bytes()).decode() for path in paths}
    return files | ({_MODEL_NAME: str(model)} if model in BUILT_IN_MODELS else {})


def decode_metadata(metadata: Mapping[str, str], path: PathLike) -> tuple[Acquisition, Model]:
    """Invert :func:`encode_metadata` for the graph in the file ``path``.

    Raises:
        ValueError: If the metadata is missing or corrupt.
    """
    has_checkpoint = _CHECKPOINT_FILE in metadata
    has_model = has_checkpoint or metadata.get(_MODEL_NAME) in BUILT_IN_MODELS
    if _SCAN_FILE not in metadata or not has_model:
        raise ValueError(f"{path} has no patterns or no model; expected a graph from export_onnx")
    with TemporaryDirectory() as directory:
        for name in metadata.keys() & {_SCAN_FILE, _CHECKPOINT_FILE}:
            Path(directory, name).write_bytes(base64.b64decode(metadata[name]))
        model = Path(directory, _CHECKPOINT_FILE) if has_checkpoint else metadata[_MODEL_NAME]
        return read(Path(directory, _SCAN_FILE)), load_model(model)
