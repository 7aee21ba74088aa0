"""What happens around each update."""
