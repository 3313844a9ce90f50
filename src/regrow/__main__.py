"""`python -m regrow`, which is also how `torchrun -m regrow` starts it."""

from regrow.cli.main import main

if __name__ == "__main__":
    main(prog_name="regrow")
