"""Every primitive in plain torch: the kernels' specification, and the path for other devices.

Each product and sum is its own operation, since torch fuses `alpha=` into one rounding.
"""
