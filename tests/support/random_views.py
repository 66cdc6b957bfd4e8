"""Seeded chains of memref views, with many unit dimensions, that return their last strides."""

from random import Random

import numpy as np
from support.program_text import Program


def multiply(a, b):
    """Returns the product of `a` and `b`, where None denotes a dynamic value."""
    return None if a is None or b is None else a * b


def format_number(number):
    return "?" if number is None else str(number)


class ViewWriter:
    """`shape` and `strides` are as in the current view's type, by MLIR's rules of inference."""

    def __init__(self, seed):
        self.random, self.lines, self.value = Random(seed), [], "%x"
        self.shape = self.random.choices([1, 1, 2, 3, 4], k=self.random.randint(2, 4))
        self.array = np.zeros(self.shape, np.int32)
        self.strides = [stride // 4 for stride in self.array.strides]
        self.type = f"memref<{''.join(f'{size}x' for size in self.shape)}i32>"

    def write_program(self):
        parameter = f"%x: {self.type}"
        self.add_cast(dynamic_probability=self.random.choice([0, 0, 0.5, 1]))
        views = [self.add_subview] * 3 + [self.add_collapse] * 2
        views += [self.add_expansion, self.add_transpose, self.add_cast]
        self.add_subview()
        for _ in range(self.random.randint(0, 2)):
            self.random.choice(views)()
        rank = len(self.shape)
        results = ", ".join(["%offset", *(f"%strides#{axis}" for axis in range(rank))])
        types = ", ".join(["index"] * (rank + 1))
        text = f"""func.func @main({parameter}) -> ({types}) {{
          {"\n".join(self.lines)}
          %base, %offset, %sizes:{rank}, %strides:{rank} = memref.extract_strided_metadata
              {self.value} : {self.type} -> memref<i32>, {types}{", index" * rank}
          return {results} : {types}
        }}"""
        return Program(text, [[self.array]])

    def add_view(self, text, shape, strides, keyword="to"):
        layout = f"strided<[{', '.join(map(format_number, strides))}], offset: ?>"
        result_type = f"memref<{''.join(f'{size}x' for size in shape)}i32, {layout}>"
        self.value = f"%v{len(self.lines)}"
        self.lines.append(f"{self.value} = memref.{text} : {self.type} {keyword} {result_type}")
        self.type, self.shape, self.strides = result_type, shape, strides

    def add_cast(self, dynamic_probability=0.5):
        strides = [None if self.random.random() < dynamic_probability else s for s in self.strides]
        self.add_view(f"cast {self.value}", self.shape, strides)

    def add_subview(self):
        sizes = [self.random.choice([1, 1, size]) for size in self.shape]
        offsets = [self.random.randint(0, old - new) for old, new in zip(self.shape, sizes)]
        axes = [axis for axis, size in enumerate(sizes) if size > 1 or self.random.random() < 0.5]
        axes = axes or [self.random.randrange(len(sizes))]
        text = f"subview {self.value}{offsets} {sizes} {[1] * len(sizes)}"
        self.add_view(text, [sizes[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def add_transpose(self):
        axes = self.random.sample(range(len(self.shape)), len(self.shape))
        before, after = (", ".join(f"d{axis}" for axis in order) for order in (sorted(axes), axes))
        text = f"transpose {self.value} ({before}) -> ({after})"
        self.add_view(text, [self.shape[a] for a in axes], [self.strides[a] for a in axes])

    def add_collapse(self):
        """Each group has at most one dimension that is not of size 1, so it is contiguous."""
        groups = [[0]]
        for axis, size in list(enumerate(self.shape))[1:]:
            if size == 1 or all(self.shape[other] == 1 for other in groups[-1]):
                groups[-1].append(axis)
            else:
                groups.append([axis])
        axes = [max(group, key=self.shape.__getitem__) for group in groups]
        shape, strides = [self.shape[a] for a in axes], [self.strides[a] for a in axes]
        self.add_view(f"collapse_shape {self.value} {groups}", shape, strides, "into")

    def add_expansion(self):
        groups, shape, strides = [], [], []
        for size, stride in zip(self.shape, self.strides):
            parts = self.random.choice([[size], [1, size], [size, 1]])
            groups.append(list(range(len(shape), len(shape) + len(parts))))
            shape += parts
            strides += [*(multiply(stride, inner) for inner in parts[1:]), stride]
        text = f"expand_shape {self.value} {groups} output_shape {shape}"
        self.add_view(text, shape, strides, "into")
