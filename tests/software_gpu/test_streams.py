"""The software GPU finds each kind of missing wait, and accepts each way of putting two streams in order."""

import pytest
import torch

from ckpt import software_gpu

pytestmark = [pytest.mark.gpu, pytest.mark.software_gpu]
races = pytest.raises(software_gpu.StreamRace, match="no wait puts them in order")


def ones():
    return torch.ones(1000, device="cuda")


def through_a_third_stream(side):
    third = torch.cuda.Stream()
    third.wait_stream(torch.cuda.current_stream())
    side.wait_stream(third)


def by_polling(side):
    event = torch.cuda.current_stream().record_event()
    while not event.query():
        pass


ORDERS = {
    "a stream": lambda side: side.wait_stream(torch.cuda.current_stream()),
    "a third stream": through_a_third_stream,
    "the host, for the device": lambda side: torch.cuda.synchronize(),
    "the host, for an event": lambda side: torch.cuda.current_stream().record_event().synchronize(),
    "the host, for a number": lambda side: ones().sum().item(),
    "the host, by polling": by_polling,
}


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_a_read_after_a_wait_passes(order):
    side, x = torch.cuda.Stream(), ones()
    order(side)
    with torch.cuda.stream(side):
        assert x.sum() == 1000


def test_a_read_with_no_wait_or_with_one_that_came_too_early_races():
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    x = ones()
    with torch.cuda.stream(side), pytest.raises(software_gpu.StreamRace, match=r"sum.* reads .*fill_.* writes"):
        x.sum()


def test_two_reads_do_not_race_nor_do_other_bytes_but_a_write_over_a_read_does():
    side, x = torch.cuda.Stream(), ones()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x[:500].sum()
    x.sum(), x[500:].zero_()
    with races:
        x[499:].zero_()


@pytest.mark.parametrize("is_recorded", [False, True])
def test_memory_that_is_freed_under_a_side_stream_races_with_its_next_owner_unless_the_allocator_is_told(is_recorded):
    side, x = torch.cuda.Stream(), ones()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()
    if is_recorded:
        x.record_stream(side)
    address = x.data_ptr()
    del x
    if is_recorded:
        assert address not in [tensor.data_ptr() for tensor in [ones() for _ in range(50)]]
    else:
        with races:
            [ones() for _ in range(5000)]


def test_pinned_memory_is_checked_too():
    side, x, host = torch.cuda.Stream(), ones(), torch.empty(1000, pin_memory=True)
    host.copy_(x, non_blocking=True)
    with torch.cuda.stream(side), races:
        host.to("cuda", non_blocking=True)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
def test_two_cards_have_memory_of_their_own_and_copies_between_them_are_in_order():
    free = [torch.cuda.mem_get_info(card)[0] for card in (0, 1)]
    held = torch.empty(2**30, dtype=torch.uint8, device="cuda:1")
    assert [before - torch.cuda.mem_get_info(card)[0] for card, before in enumerate(free)] == [0, held.nbytes]
    x = ones().requires_grad_()
    (3 * (2 * x).to("cuda:1")).to("cuda:0").sum().backward()
    assert x.grad.tolist() == [6] * 1000
