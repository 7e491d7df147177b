"""Keeping requests with different salts apart in the cache of encoded media."""

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request


class SaltingMedia(Scheduler):
    def add_request(self, request: Request) -> None:
        for item in request.mm_features if request.cache_salt else ():
            item.identifier += f":{request.cache_salt}"  # Encoded media are kept by this name.
        super().add_request(request)
