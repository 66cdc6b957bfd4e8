"""The measurements of `Executable.profile`."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter


@dataclass
class KernelTime:
    """The call count and the total time of one kernel."""

    name: str
    place: str | None
    calls: int = 0
    seconds: float = 0.0
    layer: str | None = None
    multiply_adds: int = 0
    """The total over all calls. Only the `graph` executor counts them."""


@dataclass
class Profile:
    """The memory usage and the kernel times of one call.

    The arena counts as an allocation. Arguments, weights and `out=` results do not.
    """

    peak_bytes: int = 0
    allocations: int = 0
    releases: int = 0
    live_bytes: int = 0
    kernels: list[KernelTime] = field(default_factory=list)
    """The slowest first."""
    seconds: float = 0.0

    @property
    def layers(self) -> dict[str, float]:
        """The seconds spent in each layer, the slowest first. An unnamed layer is keyed by
        location.
        """
        times: dict[str, float] = {}
        for kernel in self.kernels:
            key = kernel.layer or kernel.place or kernel.name
            times[key] = times.get(key, 0.0) + kernel.seconds
        return dict(sorted(times.items(), key=lambda pair: -pair[1]))

    def __str__(self) -> str:
        lines = [f"peak: {self.peak_bytes} bytes, allocations: {self.allocations}"]
        for kernel in self.kernels:
            time = f"{kernel.seconds * 1e3:10.3f} ms {kernel.calls:8} x"
            lines.append("  ".join(filter(None, (time, kernel.name, kernel.layer, kernel.place))))
        return "\n".join(lines)


class _ProfileRequest(threading.local):
    """The profile that the next run on this thread must fill."""

    profile: Profile | None = None


_request = _ProfileRequest()


def profile_call(call: Callable[[], object]) -> Profile:
    """Returns the profile of the first run that `call` starts, but not of nested runs."""
    _request.profile = profile = Profile()
    start = perf_counter()
    try:
        call()
    finally:
        _request.profile = None
    profile.seconds = perf_counter() - start
    profile.kernels.sort(key=lambda kernel: -kernel.seconds)
    return profile


def pop_requested_profile() -> Profile | None:
    """Returns and clears the profile that `profile_call` requested on this thread, if any."""
    if profile := _request.profile:
        _request.profile = None
    return profile
