from transformers import TrainerCallback


class MinLRCallback(TrainerCallback):
    def __init__(self, min_lr: float) -> None:
        pass
