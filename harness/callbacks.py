"""Makes a checkout's `callbacks/` folder importable as `harness.callbacks`.

It is never imported as `callbacks`, because users keep files of that name beside their models.
A wheel installs the folder inside this package, where it takes precedence over this file.
"""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from callbacks import GpuMemory, StepTimer, bottleneck, cadence, nvml, step_timer

    __all__ = ["GpuMemory", "StepTimer", "bottleneck", "cadence", "nvml", "step_timer"]
else:
    _spec = spec_from_file_location(__name__, Path(__file__).parent.parent / "callbacks" / "__init__.py")
    sys.modules[__name__] = module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[__name__])
