from transformers import TrainerCallback


class NEFTuneCallback(TrainerCallback):
    def __init__(self, alpha: float = 5.0) -> None:
        pass
