"""One pool's pages, counted on the host. Requests share those that hold the same tokens."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Sequence


class Pages:
    """Counts the holders of each page in one pool.

    A page that is published under a key stays cached after its requests end, until the pool needs it for other
    tokens.
    """

    def __init__(self, size: int) -> None:
        self.size, self._blank = size, list(range(size))
        self._holders: Counter[int] = Counter()
        self._unheld: OrderedDict[int, None] = OrderedDict()  # published; the longest unused come first
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._unheld)

    def find(self, keys: Sequence[bytes]) -> list[int]:
        """Returns the pages that are published under the keys, up to the first key that has none."""
        return [self._by_key[key] for key in itertools.takewhile(self._by_key.__contains__, keys)]

    def room(self, found: Sequence[int]) -> int:
        """Returns the most pages that a request can have, if they begin with those `found`."""
        return self.free + sum(page in self._holders for page in found)

    def take(self, count: int, found: Sequence[int]) -> list[int]:
        """Returns `count` pages: those `found`, then blank ones, then the cached ones longest unused."""
        for page in found:
            self._unheld.pop(page, None)
        pages = [*found, *self._blank[: count - len(found)]]
        del self._blank[: count - len(found)]
        while len(pages) < count:
            pages.append(self._unheld.popitem(last=False)[0])
            del self._by_key[self._keys.pop(pages[-1])]
        self._holders.update(pages)
        return pages

    def publish(self, pages: Sequence[int], keys: Sequence[bytes]) -> None:
        """Lets later requests find full pages by their keys. Nothing may write to these pages again."""
        for page, key in zip(pages, keys, strict=False):
            if key not in self._by_key:
                self._by_key[key], self._keys[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        self._holders.subtract(pages)
        unheld = [page for page in pages if not self._holders[page]]
        for page in reversed(unheld):  # A page is of no use without those before it, so it is dropped first.
            del self._holders[page]
            if page in self._keys:
                self._unheld[page] = None
        # They are handed out first, so that memory that has never been used stays untouched.
        self._blank[:0] = [page for page in unheld if page not in self._keys]
