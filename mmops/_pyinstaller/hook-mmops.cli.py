"""Only a program that uses the command line gets the benchmarks, whose peers are large."""

from PyInstaller.utils.hooks import collect_submodules

hiddenimports = [*collect_submodules("mmops.cli"), *collect_submodules("mmops.bench")]
