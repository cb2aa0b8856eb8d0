from lightning.pytorch import Callback


class Goals(Callback):
    def __init__(self, relabel: str | None = None) -> None:
        pass
