"""The export of a reconstruction to ONNX."""

import copy
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from spyrit_deepem.acquisition.layouts import get_reading_count, resolve_layout
from spyrit_deepem.acquisition.scan import Acquisition, check_patterns_type
from spyrit_deepem.calibration.pipeline import Calibration, screen_readings
from spyrit_deepem.calibration.readings import Readings
from spyrit_deepem.networks.checkpoint import load_model
from spyrit_deepem.networks.model import Model
from spyrit_deepem.operators.base import Patterns
from spyrit_deepem.pipeline import PipelineOptions, reconstruct_calibration
from spyrit_deepem.realtime.metadata import encode_metadata
from spyrit_deepem.solvers.cache import get_operator_cache
from spyrit_deepem.utils.files import PathLike, check_output_path, write_atomically

INPUT_NAME = "readings"
_OUTPUT_NAMES = ["image", "suspect"]
#: The oldest operator set that torch writes, so that the most runtimes read the graph.
_OPSET_VERSION = 18


def check_onnx_modules(*names: str) -> None:
    """Raise ``ModuleNotFoundError`` unless the modules ``names`` of the ONNX extra exist."""
    for name in names:
        if find_spec(name) is None:
            raise ModuleNotFoundError(f'{name} is not installed: pip install ".[onnx]"')


class _ReconstructionGraph(nn.Module):
    """Maps the readings of a scan to its image, and to whether it may have a fault."""

    def __init__(self, scan: Acquisition, model: Model) -> None:
        super().__init__()
        self.model = model
        self._layout = scan.layout
        self._cache = get_operator_cache(scan.patterns)

    def forward(self, readings: Tensor) -> tuple[Tensor, Tensor]:
        measurements, is_suspect = screen_readings(Readings(readings, self._layout), self._cache)
        calibration = Calibration.from_measurements(measurements)
        output = reconstruct_calibration(calibration, self._cache, self.model, PipelineOptions())
        return output.image, is_suspect | ~output.image.sum((1, 2)).isfinite()


def export_onnx(
    patterns: Patterns,
    path: PathLike,
    model: PathLike | Model = "fast",
    *,
    layout: str = "pairs",
    overwrite: bool = False,
) -> None:
    """Write one ONNX graph from the raw readings of a scan to its image.

    The graph estimates the noise and the brightness from each scan, as :func:`reconstruct` does.
    It corrects no fault, but flags the scans that may have one.

    Args:
        patterns: Hadamard patterns or a matrix. Any Hadamard scan of up to 128×128 pixels is
            accepted, and a larger one if it is complete or has up to about 16,000 patterns.
        path: The ``.onnx`` file to write.
        model: As for :func:`reconstruct`.
        layout: As for :class:`Acquisition`.
        overwrite: Whether to replace an existing file.

    Shape:
        The input ``readings`` is float32 ``(1, T)``. The outputs are ``image``, float32
        ``(1, h, w)`` in counts per pixel, and ``suspect``, boolean ``(1,)``.

    Raises:
        TypeError: If ``patterns`` has another type.
        ValueError: If the reconstruction for these patterns cannot be traced.
        FileExistsError: If ``path`` exists and ``overwrite`` is false.
        ModuleNotFoundError: If the ``onnx`` extra is not installed.

    Example:
        >>> import spyrit_deepem as em
        >>> export_onnx(em.FourierPatterns(16, 20), "fourier.onnx")
        Traceback (most recent call last):
        ValueError: cannot export a 'universal' model for FourierPatterns(...
    """
    check_onnx_modules("onnx", "onnxscript")
    check_patterns_type(patterns)
    check_output_path(path, overwrite)
    readings = torch.ones(1, get_reading_count(patterns, resolve_layout(layout, patterns)))
    scan = Acquisition(readings, patterns, layout=layout)
    network = copy.deepcopy(load_model(model)).to("cpu", torch.float32).requires_grad_(False)
    network.check_operator(patterns)
    graph = _ReconstructionGraph(scan, network).eval()
    try:
        program = torch.export.export(graph, (readings,), strict=False)
    except RuntimeError as error:
        raise ValueError(
            f"cannot export a {network.kind!r} model for {patterns!r} in layout {layout!r}: its "
            "solver iterates until convergence; use reconstruct, or fewer Hadamard patterns"
        ) from error
    onnx_program = torch.onnx.export(
        program,
        input_names=[INPUT_NAME],
        output_names=_OUTPUT_NAMES,
        opset_version=_OPSET_VERSION,
        dynamo=True,
        verbose=False,
    )
    assert onnx_program is not None
    for node in onnx_program.model.graph:
        # These are stack traces, with the paths of this installation.
        node.metadata_props.clear()
    onnx_program.model.metadata_props.update(encode_metadata(scan, model))
    with write_atomically(path, overwrite) as temporary_path:
        onnx_program.save(temporary_path)
