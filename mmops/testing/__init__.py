"""Samples for each op, and the conformance suite that runs them on any backend and device."""

from mmops.testing._simulator import simulate_mlu
from mmops.testing.closeness import assert_close
from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs
from mmops.testing.targets import devices, temporary_backend

__all__ = [
    "ErrorInput",
    "Make",
    "Sample",
    "assert_close",
    "devices",
    "error_inputs",
    "sample_inputs",
    "simulate_mlu",
    "temporary_backend",
]
