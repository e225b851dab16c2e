from transformers import TrainerCallback


class SavePeftModelCallback(TrainerCallback):
    def __init__(self) -> None:
        pass
