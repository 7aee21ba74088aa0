"""All that exists for programs written for torch4keras or CoLLiE."""
