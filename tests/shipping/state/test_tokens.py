import operator
import re

import pytest
import torch
from torch.nn.attention import SDPBackend

from nbsafeloader.shipping.state.tokens import CLOSED, Reader


@pytest.mark.parametrize(
    "one, other",
    [
        (torch.float32, torch.float16),
        (torch.contiguous_format, torch.channels_last),
        (SDPBackend.MATH, SDPBackend.FLASH_ATTENTION),
        (re.compile("a" * 300), re.compile("a" * 301)),
        (re.compile("a"), re.compile("a", re.IGNORECASE)),
        (re.compile("a").match, re.compile("b").match),
        ("{:.1f}".format, "{:.2f}".format),
        (operator.itemgetter(0), operator.itemgetter(1)),
        (operator.attrgetter("a"), operator.attrgetter("b")),
    ],
)
def test_a_constant_written_in_c_is_told_from_another_of_its_type(one, other):
    assert Reader().token(one) == Reader().token(one) != Reader().token(other)
    assert Reader().nature(one) is CLOSED
