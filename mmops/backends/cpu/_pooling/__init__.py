"""Steps that the RoI pooling ops share.

An op says what it does with one bin. `templates` builds its forward and backward kernels around that, and
`launch` runs them. Kernels work on NHWC, so that a vector is 16 channels of one pixel.
"""
