"""The result of a reconstruction."""

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray

from spyrit_deepem import __version__
from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.acquisition.scan import Acquisition
from spyrit_deepem.calibration.diagnostics import Diagnostic
from spyrit_deepem.calibration.pipeline import calibrate
from spyrit_deepem.calibration.readings import CalibrationOptions, ScanReadings
from spyrit_deepem.io.cube import Cube
from spyrit_deepem.io.writing import write_cube
from spyrit_deepem.operators.base import Operator
from spyrit_deepem.solvers.cache import get_operator_cache
from spyrit_deepem.utils.chunks import get_chunk_size
from spyrit_deepem.utils.files import PathLike, write_atomically
from spyrit_deepem.utils.safetensors_files import JsonObject

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FloatArray = NDArray[np.float32]
_REPORT_DPI = 110


@dataclass(frozen=True, eq=False)
class Result:
    """Reconstructed images, with what calibration found in the scan.

    Attributes:
        image: ``(..., h, w)``, in detector counts per pixel, in the coordinates of the patterns.
        std: The expected error of each pixel, or None unless ``uncertainty`` was requested.
        noise_std: ``(...)``: the standard deviation of the noise of one measurement, in counts.
        drift: ``(...)``: the relative range of the lamp drift that was corrected; 0.1 is 10 %.
        missing_pairs: The number of saturated or missing pairs that were excluded.
        rank: The number of spectral components; 0 if the images were reconstructed separately.
        settings: The model and the other options of :func:`reconstruct`.
        scan: The scan, after the selection of wavelengths and binning.
        diagnostics: One :class:`Diagnostic` for each kind of fault that was corrected or
            suspected, with its size and indices. It is empty for a clean scan.

    Example:
        >>> import spyrit_deepem as em
        >>> scan = em.simulate(em.samples.photograph("camera", 32), em.HadamardPatterns(32, 256))
        >>> result = em.reconstruct(scan, "linear")
        >>> result.image.shape, result.diagnostics
        ((32, 32), ())
    """

    image: FloatArray = field(repr=False)
    std: FloatArray | None = field(repr=False)
    noise_std: FloatArray = field(repr=False)
    drift: FloatArray = field(repr=False)
    missing_pairs: int
    rank: int
    settings: JsonObject
    scan: Acquisition
    diagnostics: tuple[Diagnostic, ...] = ()

    @property
    def wavelengths(self) -> NDArray[np.float64] | None:
        """The ``(L,)`` wavelengths of a cube, or None."""
        return self.scan.wavelengths

    def interval(self, level: float = 0.9) -> tuple[FloatArray, FloatArray]:
        """Compute the normal interval that contains a pixel with probability ``level``.

        Args:
            level: The probability, strictly between 0 and 1.

        Returns:
            The lower and the upper bound, each with the shape of :attr:`image`.

        Raises:
            ValueError: If the result has no :attr:`std`, or ``level`` is out of range.

        Example:
            >>> import spyrit_deepem as em
            >>> scan = em.simulate(em.samples.photograph("camera", 16), em.HadamardPatterns(16))
            >>> low, high = em.reconstruct(scan, "linear", uncertainty=True).interval(0.9)
            >>> bool((low < high).all())
            True
        """
        if self.std is None:
            raise ValueError("interval requires std; call reconstruct(..., uncertainty=True)")
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, got {level}")
        quantile = torch.special.ndtri(torch.tensor((1 + level) / 2, dtype=torch.float64)).item()
        return self.image - quantile * self.std, self.image + quantile * self.std

    def residual(self, rows: slice = slice(None)) -> FloatArray:
        r"""Compute the normalised residual :math:`(m - H f) / \sigma` of the images :math:`f`.

        The measurements :math:`m` and their noise :math:`\sigma` are calibrated as they were for
        the reconstruction. An image absorbs part of the noise, so a root mean square below 1 is
        normal. A small residual does not show that the patterns or their order are correct.

        Args:
            rows: The images to evaluate, as a slice of the flattened batch.

        Returns:
            An array of shape ``(B, M)``, with NaN where a measurement is missing or has no noise.

        Example:
            >>> import spyrit_deepem as em
            >>> scan = em.simulate(em.samples.photographs(3, 16), em.HadamardPatterns(16, 64))
            >>> em.reconstruct(scan, "linear").residual(slice(2)).shape
            (2, 64)
        """
        indices = np.arange(self.noise_std.size)[rows]
        if len(indices) == 0:
            return np.empty((0, self.scan.patterns.count), np.float32)
        return self._compute_residual(self._calibrate_images(indices), indices)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the images, with the settings and the diagnostics as JSON metadata.

        Args:
            path: The file. Its extension selects the format: ``.npz``, ``.tif`` (ImageJ),
                ``.ome.tif``, ``.hdr`` (ENVI) or ``.png`` (an 8-bit preview).
            overwrite: Whether to replace an existing file.

        Raises:
            ValueError: If the extension is not supported.
            FileExistsError: If the file exists and ``overwrite`` is false.

        Example:
            >>> import tempfile
            >>> import spyrit_deepem as em
            >>> scan = em.simulate(em.samples.photograph("camera", 16), em.HadamardPatterns(16))
            >>> with tempfile.TemporaryDirectory() as directory:
            ...     em.reconstruct(scan, "linear").save(f"{directory}/image.tif")
        """
        write_cube(self._build_cube(), path, overwrite)

    def plot(self) -> "Figure":
        """Draw the one-page report in a new pyplot figure.

        The report shows one image beside its plain inverse, its raw readings and pair sums, the
        corrections, the energy by pattern beside the prior's, the residual and the diagnostics.
        Of several images or channels, it shows the brightest of those with the most diagnostics.

        Returns:
            The figure.

        Example:
            >>> import spyrit_deepem as em
            >>> scan = em.simulate(em.samples.photograph("camera", 16), em.HadamardPatterns(16))
            >>> figure = em.reconstruct(scan, "linear").plot()
        """
        from matplotlib import pyplot

        return self._draw_report(pyplot.figure())

    def save_report(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the report of :meth:`plot` to a file, without pyplot.

        Args:
            path: The file, in any format of Matplotlib, such as ``.png`` or ``.pdf``.
            overwrite: Whether to replace an existing file.

        Raises:
            FileExistsError: If the file exists and ``overwrite`` is false.

        Example:
            >>> import tempfile
            >>> import spyrit_deepem as em
            >>> scan = em.simulate(em.samples.photograph("camera", 16), em.HadamardPatterns(16))
            >>> with tempfile.TemporaryDirectory() as directory:
            ...     em.reconstruct(scan, "linear").save_report(f"{directory}/report.png")
        """
        from matplotlib.figure import Figure

        with write_atomically(path, overwrite) as temporary_path:
            self._draw_report(Figure()).savefig(temporary_path, dpi=_REPORT_DPI)

    def _get_image_operator(self) -> Operator:
        """Return the patterns on the grid of the images."""
        patterns = self.scan.patterns
        if self.image.shape[len(self.scan.batch_shape) :] == patterns.shape:
            return patterns
        return patterns.on_grid(self.image.shape[-2:])

    def _calibrate_images(
        self, indices: NDArray[np.intp], corrections: bool = True
    ) -> Measurements:
        """Calibrate the images at ascending or descending ``indices`` as the reconstruction did.

        ``corrections=False`` overrides the setting of the reconstruction.
        """
        is_joint = self.settings["joint"] and self.wavelengths is not None
        options = CalibrationOptions(
            corrections=corrections and self.settings["corrections"], spectral=is_joint
        )
        readings = ScanReadings(self.scan, torch.device("cpu"))
        cache = get_operator_cache(self.scan.patterns)
        # The channels of a cube are calibrated together, even if only some are requested.
        if is_joint:
            group_size = self.scan.batch_shape[-1]
        else:
            group_size = get_chunk_size(self.scan.patterns.count, torch.empty(0))
        groups, offsets = np.divmod(indices, group_size)
        parts = []
        for group in dict.fromkeys(groups.tolist()):
            rows = slice(group * group_size, (group + 1) * group_size)
            measurements = calibrate(readings[rows], cache, options).measurements
            parts.append(measurements[torch.from_numpy(offsets[groups == group])])
        return Measurements.concatenate_batches(parts)

    def _compute_residual(
        self, measurements: Measurements, indices: NDArray[np.intp]
    ) -> FloatArray:
        operator = self._get_image_operator()
        images = torch.from_numpy(self.image.reshape(-1, *operator.shape)[indices])
        variance = measurements.variance
        residual = (measurements.values - operator.measure(images)) / variance.sqrt()
        return residual.where(variance.isfinite() & (variance > 0), torch.nan).numpy()

    def _build_cube(self) -> Cube:
        metadata = self.settings | {
            "software": f"spyrit_deepem {__version__}",
            "missing_pairs": self.missing_pairs,
            "rank": self.rank,
            "lamp_drift": float(self.drift.max()),
            "diagnostics": [asdict(diagnostic) for diagnostic in self.diagnostics],
        }
        extras: dict[str, NDArray[np.generic]] = {"noise_std": self.noise_std}
        basis = self._get_image_operator().walsh_basis
        if basis is not None:
            extras["indices"] = basis.indices.numpy()
        return Cube.from_scan(self.scan, self.image, self.std, metadata, extras)

    def _draw_report(self, figure: "Figure") -> "Figure":
        # Matplotlib is slow to import, and most programs draw no report.
        from spyrit_deepem.plotting.report import draw_report
        from spyrit_deepem.plotting.report_data import ReportData, select_report_image

        cube = self._build_cube()
        index = select_report_image(cube, self.diagnostics)
        indices = np.array([index])
        measurements = self._calibrate_images(indices)
        report_data = ReportData(
            cube=cube,
            scan=self.scan,
            operator=self._get_image_operator(),
            diagnostics=self.diagnostics,
            image_index=index,
            measurements=measurements,
            raw_measurements=self._calibrate_images(indices, corrections=False),
            residual=self._compute_residual(measurements, indices)[0],
        )
        draw_report(figure, report_data)
        return figure
