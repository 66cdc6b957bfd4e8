"""A progress line on the terminal for long builds."""

import sys
from collections.abc import Callable, Generator
from contextlib import contextmanager

DISPLAY_DELAY_SECONDS = 0.5
ProgressCallback = Callable[[str], object]


@contextmanager
def open_progress_line() -> Generator[ProgressCallback]:
    """Yields a callback to call with the name of each stage. It prints only if stderr is a
    terminal.
    """
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda stage: None
        return
    from tqdm import tqdm  # slow to import, and seldom needed

    bar_format = "memplan: step {n}, {desc} [{elapsed}]"
    with tqdm(
        bar_format=bar_format, delay=DISPLAY_DELAY_SECONDS, mininterval=0, miniters=0, leave=False
    ) as line:

        def report_progress(stage: str) -> None:
            line.set_description_str(stage, refresh=False)
            line.update()

        yield report_progress
