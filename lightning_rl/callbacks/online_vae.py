from lightning.pytorch import Callback


class OnlineVAE(Callback):
    def __init__(self, latents: int | None = None) -> None:
        pass
