"""DeepSpeed and its ZeRO stages."""
