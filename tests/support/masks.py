"""A mask's digits depend on where it stands, so tests compare without them."""

import re

from policies.detection import MASK


def without_digits(text):
    if isinstance(text, bytes):
        return re.sub(MASK.encode() + rb"\d{5}", MASK.encode(), text)
    return re.sub(MASK + r"\d{5}", MASK, text)
