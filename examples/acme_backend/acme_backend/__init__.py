"""An example backend. It serves the CPU, so that it runs anywhere; a vendor names its own device type."""

import mmops

backend = mmops.Backend("acme", device_type="cpu", priority=10, kernels="acme_backend.kernels")
