"""The groups of `nms_match` end up as a Python list, so its work is done on the host."""

from mmops.backends.cuda._runtime.host import serve_through_host

serve_through_host("nms_match")
