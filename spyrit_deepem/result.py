"""The result of a reconstruction."""

from dataclasses import asdict, dataclass, field, replace
from statistics import NormalDist
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray

from spyrit_deepem import __version__
from spyrit_deepem.acquisition.scan import Acquisition
from spyrit_deepem.calibration.diagnostics import Diagnostic
from spyrit_deepem.io.cube import UNITS, Cube
from spyrit_deepem.io.writing import write_cube
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.quantification.fit import Fit
from spyrit_deepem.quantification.regions import RegionMeans, build_region_weights
from spyrit_deepem.utils.files import PathLike, write_atomically
from spyrit_deepem.utils.safetensors_files import JsonObject
from spyrit_deepem.utils.tensors import RealArray

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FloatArray = NDArray[np.float32]
_REPORT_DPI = 110


@dataclass(frozen=True, eq=False)
class Result:
    """Reconstructed images, with what calibration found in the scan.

    Attributes:
        image: ``(..., h, w)``, in detector counts per pixel, in the coordinates of the patterns.
            With ``white``, it is a reflectance. With ``endmembers``, the axis of the channels holds
            the abundance maps.
        std: The expected error of each pixel, or None unless ``uncertainty`` was requested.
        noise_std: For each image or channel of the scan, the standard deviation of the noise of
            one measurement, in counts.
        drift: Likewise, the relative range of the lamp drift that was corrected; 0.1 is 10 %.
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
    fit: Fit = field(repr=False)
    diagnostics: tuple[Diagnostic, ...] = ()

    @property
    def wavelengths(self) -> NDArray[np.float64] | None:
        """The ``(L,)`` wavelengths of a cube; None for other images and for abundance maps."""
        return self.scan.wavelengths if self.fit.spectra is None else None

    def measure_regions(self, regions: RealArray) -> RegionMeans:
        r"""Estimate the mean of each region in each image, with its error.

        A mean of :attr:`image` is biased, because denoising reduces the contrast of faint objects.
        This one is that of the data-consistent image :math:`\hat f + H^+ (m - H \hat f)`. If a
        region evidently traces a sharp object, the unmeasured part of that edge is restored too.
        The error includes the noise and the unmeasured detail, with or without ``uncertainty``.
        With ``white``, the mean is the ratio of the region's means in the two scans.

        Args:
            regions: One mask or one map of non-negative weights, ``(h, w)``; a stack of those,
                ``(R, h, w)``; or an ``(h, w)`` image of integer labels, in which 0 is no region.

        Returns:
            The means, with their standard errors and their covariance.

        Shape:
            Images ``(..., h, w)`` give means ``(..., R)``. For a single mask, R is 1.

        Raises:
            ValueError: If ``regions`` does not match the images, has a negative or non-finite
                value, or has an empty region.

        Example:
            >>> import spyrit_deepem as em
            >>> scan = em.simulate(np.full((16, 16), 0.5), em.HadamardPatterns(16), alpha=100)
            >>> means = em.reconstruct(scan, "linear").measure_regions(np.eye(16))
            >>> bool(abs(means.mean[0] - 50) < 3 * means.std[0])
            True
        """
        labels, weights = build_region_weights(regions, self.fit.operator.shape)
        with torch.inference_mode():
            mean, covariance = self.fit.measure_regions(weights)
        coordinates = self._list_coordinates()
        shape = (*map(len, coordinates.values()), len(labels))
        return RegionMeans(
            mean=mean.numpy().reshape(shape),
            covariance=covariance.numpy().reshape(*shape, len(labels)),
            labels=labels.numpy(),
            weights=weights.numpy(),
            coordinates=coordinates,
        )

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
        quantile = NormalDist().inv_cdf((1 + level) / 2)
        return self.image - quantile * self.std, self.image + quantile * self.std

    def residual(self, rows: slice = slice(None)) -> FloatArray:
        r"""Compute the normalised residual :math:`(m - H f) / \sigma` of the images :math:`f`.

        The measurements :math:`m` and their noise :math:`\sigma` are those of the reconstruction,
        with one row per image or channel of the scan, also for reflectances and abundances. An
        image fits part of the noise, so a root mean square below 1 is normal. A small residual
        does not show that the patterns or their order are correct.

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
        indices = torch.tensor(range(len(self.fit.channels))[rows], dtype=torch.long)
        if len(indices) == 0:
            return np.empty((0, self.scan.patterns.count), np.float32)
        measurements = self.fit.channels[indices]
        prediction = self.fit.operator.measure(self.fit.compute_channel_images()[indices])
        variance = measurements.variance
        residual = (measurements.values - prediction) / variance.sqrt()
        return residual.where(variance.isfinite() & (variance > 0), torch.nan).numpy()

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

    def plot(self, regions: RealArray | None = None) -> "Figure":
        """Draw the one-page report in a new pyplot figure.

        The report shows one image beside its plain inverse, its raw readings and pair sums, the
        corrections, the energy by pattern beside the prior's, the residual and the diagnostics.
        Of several images or channels, it shows the brightest of those with the most diagnostics.
        That image is in counts, also for reflectances and abundances.

        Args:
            regions: As for :meth:`measure_regions`, to add each region's spectrum or time course.

        Returns:
            The figure.

        Example:
            >>> import spyrit_deepem as em
            >>> scan = em.simulate(em.samples.photograph("camera", 16), em.HadamardPatterns(16))
            >>> figure = em.reconstruct(scan, "linear").plot()
        """
        from matplotlib import pyplot

        return self._draw_report(pyplot.figure(), regions)

    def save_report(
        self, path: PathLike, *, regions: RealArray | None = None, overwrite: bool = False
    ) -> None:
        """Write the report of :meth:`plot` to a file, without pyplot.

        Args:
            path: The file, in any format of Matplotlib, such as ``.png`` or ``.pdf``.
            regions: As for :meth:`plot`.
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
            self._draw_report(Figure(), regions).savefig(temporary_path, dpi=_REPORT_DPI)

    def _list_coordinates(self) -> dict[str, NDArray[np.number]]:
        """Return the name and the values of each leading axis of the images."""
        lengths = self.image.shape[: len(self.scan.batch_shape)]
        names = [f"axis_{axis}" for axis in range(len(lengths))]
        values: list[NDArray[np.number]] = [np.arange(length) for length in lengths]
        if self.scan.is_video:
            names[0] = "frame"
        if self.fit.spectra is not None:
            names[-1] = "endmember"
        elif self.wavelengths is not None:
            names[-1] = "wavelength_nm" if self.scan.wavelength_unit == "nm" else "channel"
            values[-1] = self.wavelengths
        return dict(zip(names, values, strict=True))

    def _build_cube(self) -> Cube:
        metadata = self.settings | {
            "software": f"spyrit_deepem {__version__}",
            "missing_pairs": self.missing_pairs,
            "rank": self.rank,
            "lamp_drift": float(self.drift.max()),
            "diagnostics": [asdict(diagnostic) for diagnostic in self.diagnostics],
        }
        extras: dict[str, NDArray[np.generic]] = {"noise_std": self.noise_std}
        if isinstance(self.fit.patterns, HadamardPatterns):
            extras["indices"] = self.fit.patterns.indices.numpy()
        scan = self.scan
        units = UNITS if self.fit.white is None else "reflectance"
        return Cube(
            image=self.image,
            std=self.std,
            wavelengths=self.wavelengths,
            wavelength_unit=scan.wavelength_unit,
            upside_down=scan.upside_down,
            settings=metadata,
            extras=extras,
            is_video=scan.is_video,
            is_rgb=scan.is_rgb and self.wavelengths is not None,
            units=units if self.fit.spectra is None else "abundance",
        )

    def _draw_report(self, figure: "Figure", regions: RealArray | None) -> "Figure":
        # Matplotlib is slow to import, and most programs draw no report.
        from spyrit_deepem.plotting.report import draw_report
        from spyrit_deepem.plotting.report_data import ReportData, select_report_image

        cube = self._build_cube()
        units = cube.units
        if units != UNITS:
            images = self.fit.compute_channel_images().numpy()
            images = images.reshape(*self.scan.batch_shape, *self.fit.operator.shape)
            cube = replace(cube, image=images, std=None, wavelengths=self.scan.wavelengths)
        index = select_report_image(cube, self.diagnostics)
        rows = slice(index, index + 1)
        report_data = ReportData(
            cube=cube,
            scan=self.scan,
            operator=self.fit.patterns,
            diagnostics=self.diagnostics,
            image_index=index,
            measurements=self.fit.channels[rows],
            residual=self.residual(rows)[0],
            region_means=None if regions is None else self.measure_regions(regions),
            region_units=units,
        )
        draw_report(figure, report_data)
        return figure
