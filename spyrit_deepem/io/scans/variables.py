"""Selection of the readings among the variables of a MATLAB workspace or an ``.npz`` archive."""

from spyrit_deepem.io.arrays import Array, Loaders, select_variable
from spyrit_deepem.io.scans.arrangements import MIN_AXIS_LENGTH, is_counter
from spyrit_deepem.io.scans.options import PatternSequence

_COUNTS_NAMES = ("counts", "readings")


def select_counts(
    loaders: Loaders, variable: str | None, sequence: PatternSequence, has_patterns: bool
) -> Array:
    """Load ``variable``, or else ``counts``, ``readings`` or the one variable that fits.

    Args:
        loaders: The variables of an open file.
        variable: The user's choice.
        sequence: The displayed patterns.
        has_patterns: Whether the stack of patterns is one of the variables.

    Raises:
        ValueError: If several variables fit equally well.
    """
    patterns = sequence.patterns

    def rank_array(array: Array) -> int:
        is_stack = has_patterns and array.size >= patterns.count * patterns.pixel_count
        is_axis = array.size == max(array.shape, default=1) and is_counter(array.ravel())
        if array.size < MIN_AXIS_LENGTH or is_stack or is_axis or array.shape == patterns.shape:
            return 0
        # An array with one value per pixel may be an image, whatever the number of patterns.
        is_whole = any(side % sequence.pass_length == 0 for side in (array.size, *array.shape))
        return 1 + (is_whole and array.size != patterns.pixel_count)

    arrays = {name: load for name, load in loaders.items() if name != "wavelengths"}
    return select_variable(arrays, _COUNTS_NAMES, ("variable", variable), rank_array)
