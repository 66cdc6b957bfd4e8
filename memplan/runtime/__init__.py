"""The executors (`graph`, `vm` and `debug`), and the compiled file."""
