"""Stands in for the CUDA extensions that research code tells its users to compile, unless they are there."""

from __future__ import annotations

import importlib.abc
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from mmops.compat import _attention
from mmops.compat._hooks import after_import, find_behind
from mmops.compat.extensions import dcn, flash_attention
from mmops.ops.dcnv4 import DCNv4

_DEFORMABLE_DETR = (_attention.ms_deform_attn_forward, _attention.ms_deform_attn_backward)
_DCNV4_FUNCTIONS = (dcn.DCNv4Function, flash_attention.FlashDeformAttnFunction)
_DCNV4_MODULES = (DCNv4, flash_attention.FlashDeformAttn)
_MEMBERS = {
    "MultiScaleDeformableAttention": _DEFORMABLE_DETR,
    "groundingdino._C": _DEFORMABLE_DETR,
    "DCNv3": (dcn.dcnv3_forward, dcn.dcnv3_backward),
    "DCNv4": _DCNV4_FUNCTIONS + _DCNV4_MODULES,
    "DCNv4.ext": (
        dcn.dcnv4_forward,
        dcn.dcnv4_backward,
        flash_attention.flash_deform_attn_forward,
        flash_attention.flash_deform_attn_backward,
    ),
    "DCNv4.functions": _DCNV4_FUNCTIONS,
    "DCNv4.functions.dcnv4_func": (dcn.DCNv4Function,),
    "DCNv4.functions.flash_deform_attn_func": (flash_attention.FlashDeformAttnFunction,),
    "DCNv4.modules": _DCNV4_MODULES,
    "DCNv4.modules.dcnv4": (DCNv4,),
    "DCNv4.modules.flash_deform_attn": (flash_attention.FlashDeformAttn,),
}


def install() -> None:
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    after_import("pkg_resources", _give_dcnv3_a_version)
    after_import("groundingdino.models.GroundingDINO.ms_deform_attn", _patch_grounding_dino)


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _MEMBERS:
            return None
        found = find_behind(self, name, path, target)
        if found is not None and found.origin is not None:
            return found
        spec = ModuleSpec(name, self, origin="mmops", is_package=bool(_submodules(name)))
        if found is not None:  # A mere folder of that name, such as a clone of the repository.
            spec.submodule_search_locations = list(found.submodule_search_locations or ())
        return spec

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update({member.__name__: member for member in _MEMBERS[module.__name__]})
        for name in _submodules(module.__name__):
            importlib.import_module(name)


_FINDER = _Finder()


def _submodules(package: str) -> list[str]:
    return [name for name in _MEMBERS if name.rpartition(".")[0] == package]


def _is_served(name: str) -> bool:
    spec = importlib.util.find_spec(name)
    return spec is not None and spec.loader is _FINDER


def _give_dcnv3_a_version(pkg_resources: ModuleType) -> None:
    """InternImage asks for it on import. With 1.1 it passes `remove_center`."""
    if _is_served("DCNv3"):
        pkg_resources.working_set.add(pkg_resources.Distribution(project_name="DCNv3", version="1.1"))


def _patch_grounding_dino(module: ModuleType) -> None:
    """It calls its extension for CUDA tensors only, and goes on without one if that fails to import."""
    if _is_served("groundingdino._C"):
        stock = module.multi_scale_deformable_attn_pytorch
        vars(module).update(
            multi_scale_deformable_attn_pytorch=_attention.checked_stand_in(stock, _attention.attend_levels),
            _C=importlib.import_module("groundingdino._C"),
        )
