"""What regrow can be asked to do, one file each: the Python API behind the commands."""
