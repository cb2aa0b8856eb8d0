"""Train and study agents from the command line; `python run.py --help` lists the commands."""

from lightning_rl.cli import main

if __name__ == "__main__":
    main()
