"""Neural network operators, emitted as linalg on tensors and independent of any file format.

`tensors.compute` and `tensors.reduce` take a Python function from indices to an element, as TVM's
tensor expressions do. For small tensors whose elements are known, the same function is evaluated at
import time, which constant-folds shape arithmetic.
"""
