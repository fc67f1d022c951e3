"""Named samples and error inputs, in one module for each op family."""
