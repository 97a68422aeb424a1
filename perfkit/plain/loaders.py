"""Booking the fetches of torch's own loaders. The script keeps the very iterator that it asks for.

A generator in its place would start workers, and draw their seed, only at the first fetch.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from functools import partial
from itertools import repeat
from threading import get_ident
from typing import Any

from torch.utils.data import dataloader

from perfkit.integration import Function, Loop, Pass, Training, instances_of, never_compile


class LoaderWatch:
    def __init__(self, training: Training, loop: Loop) -> None:
        self._loop = loop
        self._profiling = training.phase("profiling")
        self._loaders: list[weakref.ref[Any]] | None = None
        self._thread = get_ident()
        #: A dataset may draw on a loader of its own.
        self._is_fetching = False
        #: By the iterator's id, with a reference that ends the pass as the iterator is freed.
        self._passes: dict[int, tuple[Pass, weakref.ref[Any], object]] = {}
        never_compile(LoaderWatch._iter, LoaderWatch._next, nor_callees=False)
        training.wrap(dataloader.DataLoader, "__iter__", self._iter)
        training.wrap(dataloader._BaseDataLoaderIter, "__next__", self._next)

    def iterate(self, loader: Any, make_iterator: Function) -> Iterator[Any]:
        """For a loader of another kind, which may be a wrapper around one of torch's."""
        iterator = self._hiding_loaders(make_iterator)
        batches = map(self._hiding_loaders, repeat(next), repeat(iterator))
        return self._loop.iterate(loader, lambda: batches)

    def _hiding_loaders(self, function: Function, *args: Any) -> Any:
        if self._is_fetching or get_ident() != self._thread:
            return function(*args)
        self._is_fetching = True
        try:
            return function(*args)
        finally:
            self._is_fetching = False

    def _iter(self, make_iterator: Function, loader: Any) -> Any:
        if self._is_fetching or get_ident() != self._thread:
            return make_iterator(loader)
        this = self._loop.new_pass(loader)
        fetch = partial(self._loop.fetch, gives_batch=False)
        iterator = self._hiding_loaders(fetch, this, make_iterator, loader)
        # A loader that is made in the `for` line would be gone before its first batch shows what it
        # is for. One with persistent workers holds its iterator, which must not be kept alive.
        self._follow(iterator, this, None if loader.persistent_workers else loader)
        return iterator

    def _next(self, fetch: Function, iterator: Any) -> Any:
        if self._is_fetching or get_ident() != self._thread:
            return fetch(iterator)
        known = self._passes.get(id(iterator))
        this = known[0] if known else self._adopt(iterator)
        return self._hiding_loaders(self._loop.fetch, this, fetch, iterator)

    def _adopt(self, iterator: Any) -> Pass:
        """One that was made before the run began. It does not know its loader."""
        if self._loaders is None:
            with self._profiling:
                self._loaders = list(map(weakref.ref, instances_of(dataloader.DataLoader)))
        dataset = getattr(iterator, "_dataset", None)
        loaders = (reference() for reference in self._loaders)
        its_own = (each for each in loaders if getattr(each, "dataset", self) is dataset)
        this = self._loop.new_pass(next(its_own, iterator))
        self._follow(iterator, this)
        return this

    def _follow(self, iterator: Any, this: Pass, kept: object = None) -> None:
        key = id(iterator)
        self._end(key)  # Persistent workers keep their iterator.
        if type(iterator).__weakrefoffset__:
            self._passes[key] = this, weakref.ref(iterator, partial(self._end, key)), kept

    def _end(self, key: int, _: object = None) -> None:
        if known := self._passes.pop(key, None):
            self._loop.end_pass(known[0], exhausted=False)
