"""The error that ends start-up."""


class StartupError(RuntimeError):
    """The engine cannot start as asked. `vllm serve` prints it without a traceback."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"
