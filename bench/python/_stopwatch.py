"""The stopwatch that every Python suite shares.

Contenders take turns within one run, so that a machine whose speed drifts treats them alike.
"""

import argparse
import math
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import surefoot


@dataclass(frozen=True)
class Selection:
    """The rows and the number of rounds that the command line asks for."""

    pattern: str
    rounds: int
    small: bool = False

    def wants(self, work: str) -> bool:
        return re.search(self.pattern, work, re.IGNORECASE) is not None


def selection(description: str | None, rounds: int = 9, has_small: bool = False) -> Selection:
    """Reads the command line that all suites have."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for rows")
    parser.add_argument("--rounds", type=int, default=rounds, help="timed turns per contender")
    if has_small:
        parser.add_argument(
            "--small", action="store_true", help="use sizes that an emulator can take"
        )
    return Selection(**vars(parser.parse_args()))


def medians(rounds: int, *contenders: Callable[[], object], calls: int = 1) -> list[float]:
    """The median seconds per call of each contender, over `rounds` turns after one to warm up.

    A turn is `calls` calls. Give quick work many, so that a turn is not mostly the wait for the
    last contender's threads to stop spinning.
    """
    samples: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds + 1):
        for contender, times in zip(contenders, samples, strict=True):
            start = time.perf_counter()
            for _ in range(calls):
                contender()
            times.append((time.perf_counter() - start) / calls)
    return [statistics.median(times[1:]) for times in samples]


def heading(title: str) -> None:
    """Prints the head of a Markdown table of comparisons."""
    info = surefoot.info()
    print(f"\n## {title} ({info['isa']}, {info['threads']} threads)\n")
    print("| Work | Surefoot | Peer | Peer's time | Ratio | Target |\n|---|---|---|---|---|---|")


def row(work: str, ours: float, peer: str, theirs: float, target: float | None = None) -> None:
    """Prints one comparison. The ratio is the peer's time over ours, so more is better."""
    ratio = theirs / ours
    verdict = "" if target is None else f"{target:g}x" + (", missed" if ratio < target else "")
    cells = [work, milliseconds(ours), peer, milliseconds(theirs), f"{ratio:.2f}x", verdict]
    print(f"| {' | '.join(cells)} |", flush=True)


def milliseconds(seconds: float) -> str:
    """A time to three significant digits."""
    value = seconds * 1e3
    decimals = min(max(2 - math.floor(math.log10(value)), 0), 6)
    return f"{value:.{decimals}f} ms"
