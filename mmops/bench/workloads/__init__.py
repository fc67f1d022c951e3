"""The workloads, in one module for each op family."""
