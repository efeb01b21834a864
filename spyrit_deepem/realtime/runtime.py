"""The reconstruction of scans by ONNX Runtime."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from spyrit_deepem.acquisition.scan import Acquisition
from spyrit_deepem.realtime.export import INPUT_NAME, check_onnx_modules
from spyrit_deepem.realtime.metadata import decode_metadata
from spyrit_deepem.reconstruction import reconstruct
from spyrit_deepem.utils.files import PathLike
from spyrit_deepem.utils.tensors import RealArray


class OnnxReconstructor:
    """Runs a graph from :func:`export_onnx`, and sends suspect scans through :func:`reconstruct`.

    Scans are reconstructed one at a time and separately, on as many CPU threads as torch uses.

    Args:
        path: The ``.onnx`` file.

    Attributes:
        patterns: The patterns that the graph was exported for.
        layout: The layout of its readings.
        suspect_count: The number of scans so far that have taken the slower path.

    Raises:
        FileNotFoundError: If ``path`` is not a file.
        ValueError: If the file is corrupt, or is not from :func:`export_onnx`.
        ModuleNotFoundError: If the ``onnx`` extra is not installed.

    Example:
        >>> reconstruct_counts = OnnxReconstructor("model.onnx")  # doctest: +SKIP
        >>> reconstruct_counts(counts).shape  # doctest: +SKIP
        (64, 64)
    """

    def __init__(self, path: PathLike) -> None:
        check_onnx_modules("onnxruntime")
        import onnxruntime  # type: ignore[import-untyped]

        content = Path(path).read_bytes()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        try:
            self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        # The exceptions of ONNX Runtime have no more specific base class.
        except Exception as error:
            raise ValueError(f"{path} is not an ONNX graph, or is corrupt: {error}") from None
        scan, self._model = decode_metadata(self._session.get_modelmeta().custom_metadata_map, path)
        self.patterns = scan.patterns
        self.layout = scan.layout
        self.suspect_count = 0

    def __call__(self, counts: RealArray) -> NDArray[np.float32]:
        """Reconstruct scans.

        Args:
            counts: The readings ``(..., T)``, as for :class:`Acquisition`.

        Returns:
            The images ``(..., h, w)``, in counts per pixel.

        Raises:
            ValueError: If T does not match the patterns, or no count is finite.
        """
        scan = Acquisition(counts, self.patterns, layout=self.layout)
        rows = scan.get_count_rows(slice(None)).cpu().numpy()
        images = np.empty((len(rows), *self.patterns.shape), np.float32)
        is_suspect = np.empty(len(rows), bool)
        for index, readings in enumerate(rows[:, None].astype(np.float32)):
            outputs = self._session.run(None, {INPUT_NAME: readings})
            images[index], is_suspect[index] = (output[0] for output in outputs)
        if is_suspect.any():
            self.suspect_count += int(is_suspect.sum())
            suspect_scan = Acquisition(rows[is_suspect], self.patterns, layout=self.layout)
            images[is_suspect] = reconstruct(suspect_scan, self._model).image
        return images.reshape(*scan.batch_shape, *self.patterns.shape)
