"""Keeping the warnings that a start would log."""

import logging


class Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []
        self.attach()

    def attach(self) -> None:
        """Again whenever vLLM has set its logging up, which removes every handler."""
        logger = logging.getLogger("vllm.cairn")
        logger.setLevel(min(logging.WARNING, logger.getEffectiveLevel()))
        logger.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())
