"""Finds a run's last good step: the newest of those with the fewest arrays that are not finite."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Collection, Iterator, Sequence

from jaxckpt.reporting.text import some
from jaxckpt.runtime.workers import REQUESTS

_log = logging.getLogger("jaxckpt")

# For each step: the paths of its arrays that are not finite, or None if it does not say. It leaves out steps
# that training could not go on from.
Look = Callable[[Sequence[int]], dict[int, Sequence[str] | None]]


def protected(newest_first: Sequence[int], look: Look, at_risk: Collection[int]) -> set[int]:
    """The last good step, looking no further back than it takes to tell whether that is one `at_risk`.

    A step from before finite values were recorded may be better still, so the newest of those is kept too.
    """
    good = unknown = None
    fewest, oldest = -1, min(at_risk)
    for number, paths in _lazily(newest_first, look):
        if number < oldest and good not in at_risk and unknown not in at_risk:
            break
        if paths is None:
            unknown = number if unknown is None else unknown
        elif good is None or len(paths) < fewest:
            good, fewest = number, len(paths)
        if not fewest:
            return {number}
    return {number for number in (good, unknown) if number is not None}


def warn(url: str, number: int, paths: Sequence[str] | None, earlier: Sequence[int], look: Look) -> None:
    """If the step has more such arrays than one of the `earlier` ones, which are newest first."""
    if not paths or not earlier:
        return
    # A mask makes every step of a run alike, and proving that would read every manifest. So a sample decides.
    places = {0, 1, 2, *(2**power for power in range(len(earlier).bit_length())), len(earlier) - 1}
    sample = look([earlier[place] for place in sorted(places) if place < len(earlier)])
    if all(theirs is None or len(theirs) >= len(paths) for theirs in sample.values()):
        return
    fewest = min(len(theirs) for theirs in sample.values() if theirs is not None)
    good, theirs = next((n, p) for n, p in _lazily(earlier, look) if p is not None and len(p) <= fewest)
    usual = set(theirs)
    _log.warning(
        "Step %d in %s has a NaN or an infinity in %s. The last good step is %d. To go back to it, call "
        "manager.rewind(%d), or run `jaxckpt rewind`.",
        number, url, some([path or "its array" for path in paths if path not in usual]), good, good,
    )  # fmt: skip


def _lazily(numbers: Sequence[int], look: Look) -> Iterator[tuple[int, Sequence[str] | None]]:
    """In batches that grow, since the first step usually settles it."""
    left, size = iter(numbers), 1
    while batch := list(itertools.islice(left, size)):
        yield from look(batch).items()
        size = min(2 * size, REQUESTS)
