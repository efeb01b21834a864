"""Simulate a scan of an image, a cube or a video, as a file that 'reconstruct' reads."""

import argparse
from pathlib import Path

from spyrit_deepem.cli.messages import report_result
from spyrit_deepem.cli.protection import check_outputs, list_input_paths
from spyrit_deepem.cli.scans import (
    ORDERS_HELP,
    add_generated_pattern_arguments,
    add_overwrite,
    describe_scan,
    generate_patterns,
)

EPILOG = f"""{ORDERS_HELP}
examples::

  spyrit-deepem simulate photo.png -o scan.npz --size 64 -M 1024 --alpha 50
  spyrit-deepem simulate photo.png -o scan.npz --size 48x80 --patterns fourier --phases 3 --rgb
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_argument = parser.add_argument
    add_argument(
        "scene",
        type=Path,
        help="a picture, a TIFF stack, or an array file of shape (h, w) or (L, h, w)",
    )
    add_argument("-o", "--output", type=Path, required=True, help="the scan (.npz)")
    add_argument(
        "--alpha", type=float, default=10.0, help="photons from a white pixel (default: 10)"
    )
    add_argument("--repeats", type=int, default=1, help="the number of passes (default: 1)")
    add_axis_argument = parser.add_mutually_exclusive_group().add_argument
    add_axis_argument(
        "--frames", action="store_true", help="the planes of the scene are video frames"
    )
    add_axis_argument("--rgb", action="store_true", help="scan the scene in red, green and blue")
    add_argument(
        "--calibration", type=Path, metavar="FILE", help="the detector (default: a photon counter)"
    )
    add_argument("--seed", type=int, default=0, help="the seed of the noise (default: 0)")
    add_overwrite(parser)
    add_generated_pattern_arguments(parser)


def run_command(options: argparse.Namespace) -> None:
    """Write the scan."""
    import numpy as np

    from spyrit_deepem import load_detector, save_scan, simulate
    from spyrit_deepem.io.images import read_scene

    check_outputs([options.output], list_input_paths(options), options.overwrite)
    sequence = generate_patterns(options)
    height, width = sequence.patterns.shape
    scene, stored_wavelengths = read_scene(options.scene, (height, width), rgb=options.rgb)
    wavelengths = None
    if scene.ndim == 3 and not options.frames and not options.rgb:
        channel_numbers = np.arange(len(scene), dtype=np.float64)
        wavelengths = channel_numbers if stored_wavelengths is None else stored_wavelengths
    detector = None if options.calibration is None else load_detector(options.calibration)
    scan = simulate(
        scene,
        sequence.patterns,
        options.alpha,
        wavelengths=wavelengths,
        detector=detector,
        repeats=options.repeats,
        seed=options.seed,
        layout=sequence.layout,
        frames=options.frames,
        rgb=options.rgb,
    )
    if stored_wavelengths is None:
        scan.wavelength_unit = "channel"
    save_scan(scan, options.output, overwrite=options.overwrite)
    report_result(f"wrote {options.output}: {height}×{width}, {describe_scan(scan)}")
