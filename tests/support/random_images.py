"""The convolution and pooling layers of random graphs."""

from math import prod

from support.program_text import Dim, Writer, format_operands
from support.random_arrays import compute_reassociation


class ImageLayers(Writer):
    """A mixin that needs `channels_last`, `add_weight`, `emit_init` and `emit_activation`."""

    def order_axes(self, channels, image):
        return (*image, channels) if self.channels_last else (channels, *image)

    def pick_window(self, a, pad_value=0, kernel=None):
        """Returns the padded image, channel count, kernel shape, output extents and attributes.

        Returns None unless `a` has rank 4 and only its batch size may be dynamic.
        """
        if a.rank != 4 or any(isinstance(size, Dim) for size in a.shape[1:]):
            return None
        kernel = kernel or self.random.choice([(1, 1), (3, 3), (3, 3), (2, 2), (1, 3), (5, 2)])
        strides, dilations = (
            self.random.choice([[1, 1]] * 4 + [[2, 2], [2, 1], [1, 3]]) for _ in range(2)
        )
        spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations)]
        channels, image = (
            (a.shape[3], a.shape[1:3]) if self.channels_last else (a.shape[1], a.shape[2:])
        )
        is_same = self.sample_bool(0.7)
        low = [span // 2 if is_same else self.random.randrange(2) for span in spans]
        high = [
            max((span - 1) // 2 * is_same, span - size - first)
            for span, size, first in zip(spans, image, low)
        ]
        if any(low + high):
            a = self.emit_padding(
                a, (0, *self.order_axes(0, low)), (0, *self.order_axes(0, high)), pad_value
            )
        extents = [
            (size + before + after - span) // step + 1
            for size, before, after, span, step in zip(image, low, high, spans, strides)
        ]
        attributes = f"{{dilations = dense<{dilations}> : vector<2xi64>,"
        attributes += f" strides = dense<{strides}> : vector<2xi64>}}"
        return a, channels, kernel, extents, attributes

    def emit_output_init(self, a, channels, extents, number=0):
        """Returns the initial value of an output image: filled with `number`, or a
        broadcast bias.
        """
        shape = (a.shape[0], *self.order_axes(channels, extents))
        if number or self.sample_bool(0.6):
            return self.emit_init(shape, number)
        others = [0, 1, 2] if self.channels_last else [0, 2, 3]
        output, bias = self.emit_init(shape), self.add_weight([channels])
        text = (
            f"linalg.broadcast ins({format_operands([bias])}) "
            f"outs({format_operands([output])}) dimensions = {others}"
        )
        return output.with_fields(name=self.emit_op(text))

    def emit_convolution(self, a, filters=None, kernel=None):
        if not (window := self.pick_window(a, kernel=kernel)):
            return None
        a, channels, kernel, extents, attributes = window
        filters = filters or self.random.choice([2, 5, 8, 16, 19, 32])
        name, shape = (
            ("nhwc_hwcf", (*kernel, channels, filters))
            if self.channels_last
            else ("nchw_fchw", (filters, channels, *kernel))
        )
        weight = self.add_weight(shape, channels * prod(kernel))
        return self.emit_named(
            f"conv_2d_{name}", [a, weight], self.emit_output_init(a, filters, extents), attributes
        )

    def emit_depthwise(self, a):
        if not (window := self.pick_window(a)):
            return None
        a, channels, kernel, extents, attributes = window
        name = "depthwise_conv_2d_" + ("nhwc_hwc" if self.channels_last else "nchw_chw")
        weight = self.add_weight(self.order_axes(channels, kernel), prod(kernel))
        return self.emit_named(
            name, [a, weight], self.emit_output_init(a, channels, extents), attributes
        )

    def emit_grouped(self, a):
        if self.channels_last or not (window := self.pick_window(a)) or window[1] % 2:
            return None
        a, channels, kernel, extents, attributes = window
        batch, filters, split = (
            a.shape[0],
            self.random.choice([1, 3, 8]),
            compute_reassociation(5, 1),
        )
        groups = self.emit_reassociation(a, (batch, 2, channels // 2, *a.shape[2:]), split)
        weight = self.add_weight((2, filters, channels // 2, *kernel), channels * prod(kernel) / 2)
        result = self.emit_named(
            "conv_2d_ngchw_gfchw",
            [groups, weight],
            self.emit_init((batch, 2, filters, *extents), 0),
            attributes,
        )
        return self.emit_reassociation(result, (batch, 2 * filters, *extents), split)

    def emit_bottleneck(self, a):
        wide = self.emit_convolution(a, self.random.choice([24, 48]), (1, 1))
        return wide and self.emit_convolution(
            self.emit_activation(self.emit_depthwise(self.emit_activation(wide))), 8, (1, 1)
        )

    def emit_pooling(self, a):
        kind, pad_value = self.random.choice([("max", -3), ("sum", 0)])
        if not (window := self.pick_window(a, pad_value)):
            return None
        a, channels, kernel, extents, attributes = window
        name = f"pooling_{'nhwc' if self.channels_last else 'nchw'}_{kind}"
        return self.emit_named(
            name,
            [a, self.emit_init(kernel)],
            self.emit_output_init(a, channels, extents, pad_value),
            attributes,
        )
