"""CARAFE upsampling (Wang et al., Content-Aware ReAssembly of FEatures, 2019)."""

from __future__ import annotations

from torch import Tensor, nn

from mmops._core.op import Output, coordinate, feature
from mmops._core.torch_op import TensorOp
from mmops.layout._functions import takes_layouts
from mmops.ops._checks import as_int, check_tensor

__all__ = ["CARAFE", "CARAFENaive", "CARAFEPack", "carafe", "carafe_naive"]


def _as_odd(name: str, value: int) -> int:
    size = as_int(name, value, 1)
    if size % 2 == 0:
        raise ValueError(f"{name} must be odd, got {size}")
    return size


def _as_options(kernel_size: int, group_size: int, scale_factor: int) -> tuple[int, int, int]:
    return (
        _as_odd("kernel_size", kernel_size),
        as_int("group_size", group_size, 1),
        as_int("scale_factor", scale_factor, 1),
    )


def _check(features: Tensor, masks: Tensor, size: int, groups: int, scale: int) -> None:
    check_tensor("features", features, ("N", "C", "H", "W"))
    batch, channels, height, width = features.shape
    if channels % groups != 0:
        raise ValueError(f"group_size must divide the {channels} channels, got {groups}")
    check_tensor("masks", masks, (batch, groups * size**2, height * scale, width * scale), beside=features)


_op = TensorOp(
    "carafe",
    tensors=[feature("features", "NCHW", grad=True), coordinate("masks", "N?HW", grad=True)],
    options="int kernel_size, int group_size, int scale_factor",
    output=Output("NCHW", like="features", keeps_format=True),
    shape=lambda features, masks, *options: (*features.shape[:2], *masks.shape[2:]),
    check=_check,
    check_options=_as_options,
)


@_op.function
def carafe(features: Tensor, masks: Tensor, kernel_size: int, group_size: int, scale_factor: int) -> Tensor:
    """Upsample: each output pixel weighs the window around its source pixel by a mask of its own.

    Args:
        features: `(N, C, H, W)`, taken as 0 outside the map.
        masks: `(N, group_size * kernel_size ** 2, H * scale_factor, W * scale_factor)`. Its channels run
            by group, then by the window's row and column.
        kernel_size: The window's side, an odd number.
        group_size: The number of runs of channels that have masks of their own.
        scale_factor: A whole number.

    Returns:
        `(N, C, H * scale_factor, W * scale_factor)`, in the dtype and memory format of `features`.
    """
    return _op(features, masks, *_as_options(kernel_size, group_size, scale_factor))


carafe_naive = carafe
"""The same function as `carafe`."""


class CARAFE(nn.Module):
    """`carafe` with its options stored."""

    def __init__(self, kernel_size: int, group_size: int, scale_factor: int) -> None:
        super().__init__()
        options = _as_options(kernel_size, group_size, scale_factor)
        self.kernel_size, self.group_size, self.scale_factor = options

    def forward(self, features: Tensor, masks: Tensor) -> Tensor:
        return carafe(features, masks, self.kernel_size, self.group_size, self.scale_factor)

    def extra_repr(self) -> str:
        return (
            f"kernel_size={self.kernel_size}, group_size={self.group_size}, scale_factor={self.scale_factor}"
        )


class CARAFENaive(CARAFE):
    """The same as `CARAFE`, under the name of mmcv's slower kernel."""


class CARAFEPack(nn.Module):
    """An upsampling layer that predicts the masks of `carafe` from its input.

    Args:
        channels: Of the input and the output.
        scale_factor: How many times larger the output's sides are.
        up_kernel: The `kernel_size` of `carafe`.
        up_group: The `group_size` of `carafe`.
        encoder_kernel: The size of the convolution that predicts the masks.
        encoder_dilation: Its dilation.
        compressed_channels: The channels that it reads, after a 1x1 convolution.
    """

    def __init__(
        self,
        channels: int,
        scale_factor: int,
        up_kernel: int = 5,
        up_group: int = 1,
        encoder_kernel: int = 3,
        encoder_dilation: int = 1,
        compressed_channels: int = 64,
    ) -> None:
        super().__init__()
        self.channels = as_int("channels", channels, 1)
        self.scale_factor = as_int("scale_factor", scale_factor, 1)
        self.up_kernel = _as_odd("up_kernel", up_kernel)
        self.up_group = as_int("up_group", up_group, 1)
        self.encoder_kernel = as_int("encoder_kernel", encoder_kernel, 1)
        self.encoder_dilation = as_int("encoder_dilation", encoder_dilation, 1)
        self.compressed_channels = as_int("compressed_channels", compressed_channels, 1)
        if self.channels % self.up_group != 0:
            raise ValueError(f"up_group must divide the {self.channels} channels, got {self.up_group}")
        self.channel_compressor = nn.Conv2d(self.channels, self.compressed_channels, 1)
        self.content_encoder = nn.Conv2d(
            self.compressed_channels,
            self.up_group * (self.up_kernel * self.scale_factor) ** 2,
            self.encoder_kernel,
            padding=(self.encoder_kernel - 1) * self.encoder_dilation // 2,
            dilation=self.encoder_dilation,
        )
        self.init_weights()

    def init_weights(self) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        nn.init.xavier_uniform_(self.channel_compressor.weight)
        nn.init.normal_(self.content_encoder.weight, std=0.001)

    def kernel_normalizer(self, mask: Tensor) -> Tensor:
        """Turn the encoder's output into masks at the output's size, each of which adds up to 1."""
        batch, _, height, width = mask.shape
        taps, scale = self.up_kernel**2, self.scale_factor
        weights = mask.unflatten(1, (self.up_group, taps, scale**2)).softmax(2)
        # This is `pixel_shuffle`, whose backward fails on an empty batch.
        weights = weights.reshape(batch, self.up_group * taps, scale, scale, height, width)
        return weights.permute(0, 1, 4, 2, 5, 3).flatten(4).flatten(2, 3)

    def feature_reassemble(self, x: Tensor, mask: Tensor) -> Tensor:
        return carafe(x, mask, self.up_kernel, self.up_group, self.scale_factor)

    @takes_layouts("NCHW", x="NCHW")
    def forward(self, x: Tensor) -> Tensor:
        mask = self.kernel_normalizer(self.content_encoder(self.channel_compressor(x)))
        return self.feature_reassemble(x, mask)
