"""PyInstaller's hooks for mmops, which it finds through the `pyinstaller40` entry point."""

from pathlib import Path


def hook_folders() -> list[str]:
    return [str(Path(__file__).parent)]
