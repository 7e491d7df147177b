"""How another plugin gets a layer to keep its cache in a form other than floats.

It gives the layer a `Coding` before the weights load. The layer goes on calling the same
operations, and each hands a coded cache to that plugin's own, so no kernel for floats sees one.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, Literal, ParamSpec, TypeVar

from torch import Tensor

from vllm_cairn.caches import CacheShape, PagedCache, PagedLayer
from vllm_cairn.kernels import Operation

__all__ = ["CacheOperation", "CodableLayer", "CodedCache", "Coding", "Content"]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

Content = Literal["heads", "latents", "entries", "index keys"]
"""Keys and values by head, a latent with its rotary key, or vectors to attend to or to score."""


class CodedCache(PagedCache):
    """Its `keys` and `values` are the stored form. `at` and `held` decode what they return."""

    def operation_for(self, name: str) -> Callable[..., Any]:
        """What takes the arguments of the `CacheOperation` of this name, in its place."""
        raise NotImplementedError

    def rounded(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """What `held` would return for these, once they were written."""
        raise NotImplementedError


class Coding(ABC):
    """The form of one layer's cache."""

    @abstractmethod
    def spec(self, shape: CacheShape) -> Hashable:
        """What to declare in place of the floats' `shape`."""

    @abstractmethod
    def over(self, cache: Any) -> CodedCache:
        """The layer's cache, over what the kind made, or what it had before a reload."""


class CodableLayer(PagedLayer):
    """A layer that reaches its cache only through `CacheOperation`s and `attend_long_rows`."""

    content: Content | None = None
    """What its cache holds. With None it must stay in floats."""

    coding: Coding | None = None

    @property
    def cache_spec(self) -> Hashable | None:
        return self.coding.spec(self.cache_shape) if self.coding else super().cache_spec

    @property
    def cache(self) -> PagedCache:
        try:
            cache: PagedCache = self.__dict__["cache"]
        except KeyError:
            raise AttributeError("cache") from None
        return cache

    @cache.setter
    def cache(self, made: PagedCache) -> None:
        self.__dict__["cache"] = self.coding.over(made) if self.coding else made


class CacheOperation(Operation[_Arguments, _Result]):
    """An `Operation` on caches, which are arguments or the `cache` of the items of a list."""

    def __call__(self, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        for given in args:
            for cache in [s.cache for s in given] if isinstance(given, list | tuple) else [given]:
                if isinstance(cache, CodedCache):
                    result: _Result = cache.operation_for(self.name)(*args)
                    return result
        return super().__call__(*args, **kwargs)
