"""A run's settings: the typed schema, and the loader that fills it in.

The schema is `schema`, with a file for each of its larger sections. `section`, `lengths` and `fields` describe types.
Loading goes through `yaml_reader`, `layers`, `entries`, `loader` and `error_messages`, in that order.
"""
