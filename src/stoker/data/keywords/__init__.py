"""Passages with keywords: reading, extraction, prompts, batches and scores."""
