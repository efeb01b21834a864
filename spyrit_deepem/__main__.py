"""``python -m spyrit_deepem``, which is also what ``torchrun -m`` starts."""

import sys

from spyrit_deepem.cli import main

sys.exit(main())
