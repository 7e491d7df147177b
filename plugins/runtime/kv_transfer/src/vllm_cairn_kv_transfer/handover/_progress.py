"""A prefiller's rank: it tells its desk how far each layer has got with a watched request."""

import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from torch import nn

from vllm_cairn.planes import Plane
from vllm_cairn_kv_transfer.handover._messages import Address, Orders, Written
from vllm_cairn_kv_transfer.handover._wire import Line

Fence = Callable[[], object]


class Progress:
    """A layer that runs in a graph, or stores outside its own call, is told of after the step."""

    def __init__(
        self,
        rank: int,
        model: nn.Module,
        planes: Mapping[str, Sequence[Plane]],
        fence: Callable[[], Fence],
        enter_thread: Callable[[], None],
    ) -> None:
        self._rank, self._fence, self._enter_thread = rank, fence, enter_thread
        self._indexes = {n: own[0].index for n, own in planes.items() if not n.startswith("draft.")}
        self._orders = Orders()
        self._news: queue.SimpleQueue[tuple[Fence, list[Written]]] | None = None
        for path, module in model.named_modules():
            if (name := getattr(module, "layer_name", path)) in self._indexes:
                module.register_forward_hook(partial(self._after_layer, name))

    def begin(self, orders: Orders) -> None:
        self._orders = orders

    def end(self) -> None:
        self._tell(list(self._indexes))
        self._orders = Orders()

    def _after_layer(self, name: str, *_: object) -> None:
        self._tell([name])

    def _tell(self, layers: list[str]) -> None:
        if not (watched := self._orders.watched) or not layers:
            return
        if self._news is None:
            self._news = queue.SimpleQueue()
            threading.Thread(target=self._send, args=(self._orders.desk,), daemon=True).start()
        news = []
        for row in self._indexes[layers[0]].view.whole.rows:
            if row.request and (lease := watched.get(row.request.id)):
                # Drafts may lie beyond the prompt, but a decoder reads no further than that.
                news.append(Written(*lease, self._rank, layers, row.stop))
        self._news.put((self._fence(), news))

    def _send(self, desk: Address) -> None:
        assert self._news is not None
        self._enter_thread()
        with Line(desk) as line:
            while True:
                fence, news = self._news.get()
                fence()
                for each in news:
                    line.tell(each)
