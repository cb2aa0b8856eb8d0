__version__ = "0.1.0"


#: Of run folders, checkpoints and sweeps.
FORMAT_VERSION = 2
