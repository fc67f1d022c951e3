"""Every op on every backend and device that this machine has."""

from mmops.testing.suite import pytest_generate_tests, test_conformance

__all__ = ["pytest_generate_tests", "test_conformance"]
