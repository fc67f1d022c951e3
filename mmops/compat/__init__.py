"""Stands in for other packages' compiled ops, so that code written for them runs unchanged."""

from mmops.compat.mmcv import install

__all__ = ["install"]
