"""The one false-alarm probability that decides every fault, and the thresholds that follow."""

import math
from functools import lru_cache

from scipy.special import chdtri

#: The probability that a clean scan passes the test of one term.
FALSE_ALARM_PROBABILITY = 1e-5
#: A likelihood ratio exceeds ``1 / p`` with a probability of at most ``p``, in any model.
DECISIVE_LOG_EVIDENCE = -math.log(FALSE_ALARM_PROBABILITY)
#: Fewer groups of readings cannot separate a trend or an outlier from noise.
MIN_GROUP_COUNT = 32
#: The median of a squared standard normal variable.
MEDIAN_ENERGY = 0.455


@lru_cache(maxsize=1024)
def get_energy_threshold(degrees_of_freedom: float = 1, trial_count: float = 1) -> float:
    """Return the chi-squared value that the largest of ``trial_count`` tests rarely exceeds."""
    return float(chdtri(degrees_of_freedom, FALSE_ALARM_PROBABILITY / trial_count))
