from transformers import TrainerCallback


class HubPushCallback(TrainerCallback):
    def __init__(
        self,
        repo_id: str,
        private: bool = True,
        max_retries: int = 5,
        *,
        token: str | None = None,
        push_at_end: bool = True,
    ) -> None:
        pass
