"""Recognition of an instrument's scan by the names of its files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from spyrit_deepem.acquisition.scan import Acquisition
from spyrit_deepem.io.arrays import open_arrays
from spyrit_deepem.io.scans.onepix import read_onepix_files, read_onepix_json
from spyrit_deepem.io.scans.spas import METADATA_SUFFIX, SPECTRA_SUFFIX, read_spas
from spyrit_deepem.io.scans.spihim import read_spihim


@dataclass(frozen=True)
class Instrument:
    """A file format that consists of files with a common name.

    Attributes:
        name: The instrument's name, for error messages.
        templates: The lower-case name of each file, with ``*`` for the name of the scan.
        read: The reader, which takes the files in this order, and a saturation level.
        min_file_count: How many of the files must exist for the format to be recognised.
        optional_templates: Further files, which follow the others if they exist.
    """

    name: str
    templates: tuple[str, ...]
    read: Callable[[Sequence[Path], float | None], Acquisition]
    min_file_count: int = 1
    optional_templates: tuple[str, ...] = ()

    def match_scan_names(self, file_name: str) -> set[str]:
        """Return the scan names for which ``file_name`` is one of the templates."""
        affixes = [template.split("*") for template in self.templates + self.optional_templates]
        return {
            file_name.removeprefix(prefix).removesuffix(suffix)
            for prefix, suffix in affixes
            if file_name.startswith(prefix) and file_name.endswith(suffix)
        }


_ONEPIX_EXTRAS = (
    "wavelengths_*.npy",
    "raw_acquisition_parameters_*.txt",
    "acquisition_parameters_*.txt",
)
_INSTRUMENTS = (
    Instrument("SPAS", (f"*{SPECTRA_SUFFIX}", f"*{METADATA_SUFFIX}"), read_spas),
    Instrument("SPIHIM", ("*_pos_data.mat", "*_neg_data.mat"), read_spihim),
    Instrument("ONE-PIX", ("acquisition_results_*.json",), read_onepix_json),
    # Any rig may name its arrays "spectra" and "wavelengths", so those two identify no scan.
    Instrument(
        "ONE-PIX", ("spectra_*.npy", "patterns_order_*.npy"), read_onepix_files, 3, _ONEPIX_EXTRAS
    ),
    Instrument(
        "ONE-PIX", ("spectra_*.npy", "pattern_order_*.npy"), read_onepix_files, 3, _ONEPIX_EXTRAS
    ),
)


def _list_scan_names(instrument: Instrument, path: Path, file_names: Sequence[str]) -> list[str]:
    """List the scan names in a directory, of a file, or of a prefix that is not a file."""
    if not path.exists():
        return [path.name.lower().removesuffix("_")]
    candidates = file_names if path.is_dir() else [path.name.lower()]
    scan_names: set[str] = set()
    for file_name in candidates:
        scan_names |= instrument.match_scan_names(file_name)
    return sorted(scan_names)


def _is_spihim_raw_file(path: Path) -> bool:
    if not path.name.lower().endswith("_raw.mat") or not path.is_file():
        return False
    with open_arrays(path) as loaders:
        return "spec" in loaders


def _reject_unsupported_variant(path: Path) -> None:
    if (path / "metadata.json").exists() and (path / "raw_data").is_dir():
        raise ValueError(
            "SPAS 1-D and light-sheet scans (metadata.json with raw_data/) are not supported"
        )
    candidates = path.glob("*") if path.is_dir() else [path]
    if any(map(_is_spihim_raw_file, candidates)):
        raise ValueError(
            "SPIHIM's NAME_raw.mat files are not supported; "
            "expected NAME_pos_data.mat and NAME_neg_data.mat"
        )


def find_instrument_files(path: Path) -> tuple[Instrument, list[Path]] | None:
    """Find the scan that a directory contains, or that a file or a common prefix belongs to.

    Returns:
        The instrument and its files, or None if ``path`` matches no instrument.

    Raises:
        ValueError: If a file of the scan is missing, or a directory contains several scans.
    """
    directory = path if path.is_dir() else path.parent
    files = {file.name.lower(): file for file in directory.glob("[!.]*")}
    complete_scans = []
    error_messages = []
    for instrument in _INSTRUMENTS:
        for scan_name in _list_scan_names(instrument, path, list(files)):
            templates = instrument.templates + instrument.optional_templates
            names = [template.replace("*", scan_name) for template in templates]
            scan_files = [files[name] for name in names if name in files]
            missing_names = [
                name for name in names[: len(instrument.templates)] if name not in files
            ]
            if not missing_names:
                complete_scans.append((instrument, scan_files))
            elif len(scan_files) >= instrument.min_file_count:
                error_messages.append(f"the {instrument.name} file {missing_names[0]} is missing")
    if len(complete_scans) > 1:
        first_names = [members[0].name for _, members in complete_scans]
        raise ValueError(f"found {len(complete_scans)} scans; pass one of {first_names}")
    if complete_scans:
        return complete_scans[0]
    if error_messages:
        raise ValueError(error_messages[0])
    _reject_unsupported_variant(path)
    return None
