"""Soft-NMS picks one box after another, each by scores that the last has changed."""

from mmops.backends.cuda._runtime.host import serve_through_host

serve_through_host("soft_nms")
