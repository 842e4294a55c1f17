"""The text that the study trains on: the King James Bible of 1611, which is in the public domain.

It comes from Chip Chapin's Bible Retrieval System, which Debian packages as bible-kjv.
"""

import random
import re
import subprocess
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

HELD_OUT_SHARE = 20  # one chapter in this many is never trained on


class Chapter(NamedTuple):
    book: str
    verses: list[str]


def chapters() -> tuple[list[Chapter], list[Chapter]]:
    """The chapters to train on and those that are held out, each in a fixed random order."""
    command = ["bible", "-l0", "gen1:1-rev22:21"]
    try:
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except FileNotFoundError:
        raise SystemExit("the study's text is missing: apt-get install bible-kjv") from None
    found: list[Chapter] = []
    for line in text.splitlines():
        if verse := re.fullmatch(r" +\d+ (.*)", line):
            found[-1].verses.append(verse[1])
        elif line:
            found.append(Chapter(line.rsplit(" ", 1)[0], []))
    random.Random(0).shuffle(found)
    held_out = len(found) // HELD_OUT_SHARE
    return found[held_out:], found[:held_out]


def word_streams(vocabulary: int) -> tuple[Tensor, Tensor]:
    """The training and the held-out text as ids. The commonest words and punctuation marks are one
    token each. Any other word is spelt out, letter by letter, and then ended with a space."""
    parts = [
        re.findall(r"\w+|\S", " ".join(verse for each in part for verse in each.verses).lower())
        for part in chapters()
    ]
    letters = sorted({" ", *"".join(parts[0] + parts[1])})
    common = [word for word, _ in Counter(parts[0]).most_common() if len(word) > 1]
    ids = {token: index for index, token in enumerate((letters + common)[:vocabulary])}
    training, held_out = (
        torch.tensor(
            [ids[each] for word in part for each in ([word] if word in ids else word + " ")]
        )
        for part in parts
    )
    return training, held_out
