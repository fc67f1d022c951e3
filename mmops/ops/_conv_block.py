"""A convolution, a norm and an activation, built from OpenMMLab-style config dicts without mmcv."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

Config = Mapping[str, Any]

_TORCH_LAYERS = {
    "Conv": nn.Conv2d,
    "Conv2d": nn.Conv2d,
    "BN": nn.BatchNorm2d,
    "BN2d": nn.BatchNorm2d,
    "SyncBN": nn.SyncBatchNorm,
    "GN": nn.GroupNorm,
    "IN": nn.InstanceNorm2d,
    "ReLU": nn.ReLU,
}
# The layers that configs name by a string, and their classes in `mmops.ops`.
CONFIG_NAMES = {
    "DCN": "DeformConv2dPack",
    "DCNv2": "ModulatedDeformConv2dPack",
    "SAC": "SAConv2d",
    "carafe": "CARAFEPack",
    "MultiScaleDeformableAttention": "MultiScaleDeformableAttention",
    "CrissCrossAttention": "CrissCrossAttention",
    "MMSyncBN": "SyncBatchNorm",
}
# In a checkpoint a norm's key is the abbreviation of its kind.
_NORM_KEYS = {"batch": "bn", "group": "gn", "layer": "ln", "instance": "in"}
_RELU = {"type": "ReLU"}


class ConvBlock(nn.Module):
    """Has the state-dict keys and initial weights of mmcv's ConvModule. `options` go to the convolution."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        order: Sequence[str] = ("conv", "norm", "act"),
        conv_cfg: Config | None = None,
        norm_cfg: Config | None = None,
        act_cfg: Config | None = _RELU,
        bias: bool | str = "auto",
        **options: Any,
    ) -> None:
        super().__init__()
        if sorted(order) != ["act", "conv", "norm"]:
            raise ValueError(f"the order must name 'conv', 'norm' and 'act' once each, got {order!r}")
        conv, conv_options = _layer(conv_cfg or {"type": "Conv2d"})
        bias = norm_cfg is None if bias == "auto" else bias
        self.conv = conv(in_channels, out_channels, bias=bias, **options, **conv_options)
        if not hasattr(self.conv, "init_weights"):
            nn.init.kaiming_normal_(self.conv.weight, mode="fan_out", nonlinearity="relu")
            if bias:
                nn.init.zeros_(self.conv.bias)
        keys = {"conv": "conv"}
        if norm_cfg is not None:
            normalised = out_channels if order.index("norm") > order.index("conv") else in_channels
            keys["norm"], norm = _norm(norm_cfg, normalised)
            self.add_module(keys["norm"], norm)
        if act_cfg is not None:
            activation, activation_options = _layer(act_cfg)
            keys["act"], self.activate = "activate", activation(**activation_options)
        self._steps = [keys[step] for step in order if step in keys]

    def forward(self, x: Tensor) -> Tensor:
        for key in self._steps:
            x = getattr(self, key)(x)
        return x


def _norm(config: Config, channels: int) -> tuple[str, nn.Module]:
    layer, options = _layer(config)
    requires_grad = options.pop("requires_grad", True)
    norm = layer(num_channels=channels, **options) if layer is nn.GroupNorm else layer(channels, **options)
    key = next((key for kind, key in _NORM_KEYS.items() if kind in layer.__name__.lower()), "norm_layer")
    return getattr(layer, "_abbr_", key), norm.requires_grad_(requires_grad)


def _layer(config: Config) -> tuple[Any, dict[str, Any]]:
    """Return the class that a config names, and the rest of the config."""
    if not isinstance(config, Mapping) or "type" not in config:
        raise TypeError(f"a layer's config must be a dict with the key 'type', got {config!r}")
    options = dict(config)
    name = options.pop("type")
    if isinstance(name, type):
        return name, options
    if name in _TORCH_LAYERS:
        return _TORCH_LAYERS[name], options
    if name in CONFIG_NAMES:
        return getattr(importlib.import_module("mmops.ops"), CONFIG_NAMES[name]), options
    from mmengine.registry import MODELS

    layer = MODELS.get(name)
    if layer is None:
        known = ", ".join([*_TORCH_LAYERS, *CONFIG_NAMES])
        raise ValueError(
            f"a layer's type must be a class, in mmengine's MODELS, or one of {known}, got {name!r}"
        )
    return layer, options
