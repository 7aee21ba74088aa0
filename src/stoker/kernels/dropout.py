"""Moved."""

from stoker.kernels.pointwise import dropout as dropout
from stoker.kernels.pointwise import keep_mask as keep_mask
