"""Moved."""

from stoker.kernels.pointwise import dropout as dropout, keep_mask as keep_mask
