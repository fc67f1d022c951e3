"""Stand-ins for what a client imports along with all its models, and the tested ones never use."""

import importlib.machinery
import sys
import types
from unittest import mock


class _Placeholder(types.ModuleType):
    """A package in which every name is an empty class, or a function that returns its first argument."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {}) if name[0].isupper() else lambda first=None, *_: first


class _Finder:
    def __init__(self, packages):
        self.prefixes = tuple(f"{each}." for each in packages)

    def find_spec(self, name, path, target=None):
        is_ours = f"{name}.".startswith(self.prefixes)
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, spec):
        return _Placeholder(spec.name)

    def exec_module(self, module):
        pass


def placeholders_for(*packages):
    """Return a context in which these packages, and all below them, import as stand-ins."""
    return mock.patch.object(sys, "meta_path", [_Finder(packages), *sys.meta_path])
