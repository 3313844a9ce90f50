"""A transformer layer on the CPU's native kernels, for the blocks that the engine trains, whether sparse or dense.

The model itself stays plain PyTorch. These functions give what its layers do, to rounding, with first derivatives only.
"""
