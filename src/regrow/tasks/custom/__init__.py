"""A task of the user's own, named as `my_file.py:function` or `module:function`."""
