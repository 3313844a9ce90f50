"""What listens to the loop."""
