"""The quick looks at a tensor's bytes must agree with torch's own kernels."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gradblame.instrument.checksums import Checksum, Region, small_checksum
from gradblame.instrument.non_finite.entries import is_finite
from gradblame.instrument.raw_memory import is_surely_finite
from gradblame.instrument.readings import Readings

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex64)
VIEWS = (lambda x: x, lambda x: x[1:], lambda x: x[::2], lambda x: x[:1].expand(3, -1), lambda x: x[:0])


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(st.floats(), min_size=1, max_size=6), st.sampled_from(DTYPES), st.sampled_from(VIEWS))
def test_they_agree_for_any_numbers_type_and_view(numbers, dtype, view):
    tensor = view(torch.tensor(numbers, dtype=torch.float64).to(dtype))

    assert is_finite(tensor) == bool(tensor.isfinite().all())
    if (checksum := small_checksum(tensor)) is not None:
        assert checksum == Checksum(Readings(), tensor, Region.of(tensor)).value


def test_ordinary_tensors_take_the_quick_way():
    assert is_surely_finite(torch.arange(9.0)) and small_checksum(torch.arange(9.0)) is not None


def test_tensors_without_plain_memory_are_left_alone():
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    for tensor in (torch.ones(4).to_sparse(), torch.ones(4, device="meta"), freed):
        assert not is_surely_finite(tensor) and small_checksum(tensor) is None
    answers = []
    torch.vmap(lambda row: answers.append((is_surely_finite(row), small_checksum(row))) or row)(
        torch.ones(2, 2)
    )
    assert answers == [(False, None)]
