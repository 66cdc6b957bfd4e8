"""Op interfaces, attached from outside the op classes. `memplan.hooks` is the public API."""

from memplan.interfaces import async_dialect as _async_dialect  # noqa: F401
from memplan.interfaces import gpu as _gpu  # noqa: F401
from memplan.interfaces import standard as _standard  # noqa: F401  (importing it describes the ops)
