"""The task type, the batches of a step, the step, the loop and evaluation."""
