"""Records of the faults that calibration corrected or suspected."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import SupportsFloat, SupportsInt

#: The description of each kind of fault in the readings. It ends with the meaning of the size.
DESCRIPTIONS = {
    "missing_readings": "saturated or missing readings; most readings in one image",
    "zero_padding": "zeros after an aborted acquisition; most readings in one image",
    "clipping": "readings saturated at a ceiling; most readings in one image",
    "lost_readings": "readings were lost, and the later ones shifted; their number",
    "extra_readings": "readings without a pattern shifted the later ones; their number",
    "alternating_polarity": "every second pair has its negative half first; period in pairs",
    "nonlinear_response": "non-linear detector; fraction that an ordinary reading loses",
    "noise_burst": "intervals with more noise; most readings in one image",
    "unknown_mean": "no reading gives the image mean, so the darkest pixels are black; mean",
    "mostly_saturated": "a channel saturates for most patterns; fraction of readings or light lost",
    "inconsistent": "no non-negative image explains the readings; negative fraction of the energy",
    "low_constant_pattern": "constant pattern clipped, or detector non-linear; relative deficit",
    "outliers": "spikes or dropouts; most readings in one image",
    "large_values": "spikes, or a periodic scene; largest fraction of the flux",
    "inverted_polarity": "inverted polarity; flux as read",
    "swapped_halves": "negative half before positive half; flux as read",
    "flicker": "periodic flicker; relative amplitude",
    "gain_mismatch": "unequal gain of the halves; negative over positive",
    "difference_offset": "offset common to all differences; size in counts",
    "detector_lag": "detector lag; fraction retained from the previous reading",
    "lamp_drift": "lamp drift or bleaching; range relative to the start",
    "offset_drift": "drift of the dark level; range in counts",
    "noise_mismatch": "noise contradicts the declared detector; measured over declared std",
}

#: The kinds whose correction moves the readings to other patterns.
SEQUENCE_KINDS = ("lost_readings", "extra_readings", "alternating_polarity")


@dataclass(frozen=True)
class Diagnostic:
    """One kind of fault that a scan revealed.

    Attributes:
        kind: A stable identifier, such as ``"lamp_drift"``.
        description: What was found and what ``size`` measures, as a phrase without numbers.
        corrected: Whether the fault was corrected, or only suspected.
        size: The largest magnitude of the fault among the affected images.
        indices: The affected readings along the last axis of the counts, counted across repeats.
            It is empty if the fault affects the whole scan.
        images: The affected images or channels, as indices into the flattened batch.

    Example:
        >>> print(Diagnostic("outliers", "spikes; readings", True, 2, (7, 30), (0,)))
        corrected: spikes; readings: 2 (reading indices 7, 30; image index 0)
    """

    kind: str
    description: str
    corrected: bool
    size: float
    indices: tuple[int, ...] = ()
    images: tuple[int, ...] = ()

    def __str__(self) -> str:
        status = "corrected" if self.corrected else "suspected"
        locations = {"reading": self.indices, "image": self.images}
        parts = [
            f"{name} {_format_indices(values)}" for name, values in locations.items() if values
        ]
        location = f" ({'; '.join(parts)})" if parts else ""
        return f"{status}: {self.description}: {self.size:.3g}{location}"

    def offset_images(self, offset: int) -> "Diagnostic":
        """Return the diagnostic of a chunk that starts at image ``offset`` of its batch."""
        return replace(self, images=tuple(image + offset for image in self.images))


def build_diagnostic(
    kind: str, size: SupportsFloat, indices: Iterable[SupportsInt] = (), corrected: bool = True
) -> Diagnostic:
    """Create the diagnostic of one image, for a key of ``DESCRIPTIONS``."""
    return Diagnostic(kind, DESCRIPTIONS[kind], corrected, float(size), (*map(int, indices),), (0,))


def _format_indices(indices: tuple[int, ...], limit: int = 6) -> str:
    noun = "index" if len(indices) == 1 else "indices"
    listed = f"{noun} {', '.join(map(str, indices[:limit]))}"
    return listed if len(indices) <= limit else f"{listed}, ... {len(indices)} in all"


def merge_diagnostics(diagnostics: Iterable[Diagnostic]) -> tuple[Diagnostic, ...]:
    """Combine the diagnostics of several chunks into one per kind and status."""
    groups: dict[tuple[str, bool], list[Diagnostic]] = {}
    for diagnostic in diagnostics:
        groups.setdefault((diagnostic.kind, diagnostic.corrected), []).append(diagnostic)
    merged = []
    for group in groups.values():
        largest = max(group, key=lambda diagnostic: abs(diagnostic.size))
        indices = sorted({index for diagnostic in group for index in diagnostic.indices})
        images = sorted({image for diagnostic in group for image in diagnostic.images})
        merged.append(replace(largest, indices=tuple(indices), images=tuple(images)))
    return tuple(merged)
