from lightning.pytorch import Callback


class Adaptation(Callback):
    def __init__(self, tasks: int | None = None) -> None:
        pass
