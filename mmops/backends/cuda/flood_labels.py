"""A flood takes as many serial steps as its longest path, and its callers want lists on the host."""

from mmops.backends.cuda._runtime.host import serve_through_host

serve_through_host("flood_labels")
