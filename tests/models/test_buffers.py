import torch

from edgewise.models.tensors import Buffers

CPU = torch.device("cpu")


def test_memory_is_shared_within_a_use_and_never_between_uses():
    buffers = Buffers()
    first = buffers.empty("a", (4, 6), torch.float32, CPU).fill_(1)
    buffers.empty("b", (4, 6), torch.float32, CPU).fill_(2)
    buffers.empty("a", (4, 6), torch.bfloat16, CPU).fill_(3)
    assert (first == 1).all()
    smaller = buffers.empty("a", (3, 2), torch.float32, CPU)
    assert (smaller.shape, smaller.data_ptr()) == ((3, 2), first.data_ptr())


def test_a_buffer_grows_and_then_keeps_its_size():
    buffers = Buffers()
    _, large, small = (buffers.empty("a", (n, 3), torch.float32, CPU) for n in (2, 5, 2))
    assert (large.shape, large.data_ptr()) == ((5, 3), small.data_ptr())
