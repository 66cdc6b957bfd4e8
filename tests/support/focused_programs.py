"""Seeded programs that repeat a few kinds of step and checksum their intermediate arrays.

A uniform mix of steps seldom nests a construct in itself and discards most results, so it rarely
detects a buffer that is overwritten too early.
"""

from functools import reduce

from support.random_programs import NESTING_STEPS, SIMPLE_STEPS, ProgramWriter


class FocusedWriter(ProgramWriter):
    """Restricts `ProgramWriter` to a random subset of its steps."""

    def __post_init__(self):
        super().__post_init__()
        self.budget = self.random.choice([5, 8, 11])
        simple = self.random.sample(list(SIMPLE_STEPS), 2)
        self.simple_steps = dict.fromkeys(simple, 1) | {"update": 2, "write": 2}
        self.nesting_steps = dict.fromkeys(self.random.sample(list(NESTING_STEPS), 2), 2)
        self.checksum_probability = self.random.choice([0.15, 0.5])

    def emit_step(self):
        if self.nesting == 1 and all(a.name.startswith("%x") for a in self.arrays):
            # Tensor arguments are never written, so they would hide an incorrect in-place update.
            self.arrays = [self.emit_update(a) or a for a in self.arrays]
        self.allows_blocks &= self.sample_bool(0.5)
        older = self.arrays[-3:]
        super().emit_step()
        for array in (*older, self.arrays[-1]):
            if self.sample_bool(self.checksum_probability):
                self.emit_checksum(array)
        self.i32_values = [reduce(lambda a, b: self.emit_mix("i32", a, b), self.i32_values)]

    def pick_i32(self):
        return self.i32_values[-1]

    def add_to_scope(self, values):
        super().add_to_scope(values)
        if self.sample_bool(0.5):
            self.arrays += filter(None, [self.emit_update(self.arrays[-1])])
