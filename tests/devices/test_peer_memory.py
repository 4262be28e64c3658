"""The driver's calls go through the real binding, which checks their arguments and then finds no driver to ask."""

import os
from contextlib import suppress

import pytest
import torch

from kgtrain.devices import peer_memory

driver = pytest.importorskip("cuda.bindings.driver")
PAGE, START = 2**21, 2**40


@pytest.fixture
def calls(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("a real driver would act on these calls")
    made, handle = [], driver.CUmemGenericAllocationHandle
    answers = {
        "cuInit": lambda flags: (),
        "cuDeviceGet": lambda number: [driver.CUdevice(number)],
        "cuDeviceGetAttribute": lambda attribute, card: [int(card) != 3],
        "cuDeviceCanAccessPeer": lambda reader, owner: [int(owner) != 2],
        "cuDeviceGetP2PAttribute": lambda attribute, first, second: [1],
        "cuMemGetAllocationGranularity": lambda *_: [PAGE],
        "cuMemCreate": lambda *_: [handle(1)],
        "cuMemExportToShareableHandle": lambda *_: [os.memfd_create("part")],
        "cuMemImportFromShareableHandle": lambda *_: [handle(2)],
        "cuMemAddressReserve": lambda *_: [driver.CUdeviceptr(START)],
        "cuMemMap": lambda *_: (),
        "cuMemSetAccess": lambda *_: (),
    }
    for name, answer in answers.items():

        def call(*arguments, name=name, answer=answer, real=getattr(driver, name)):  # noqa: B008
            with suppress(RuntimeError):
                real(*arguments)
            made.append((name, *arguments))
            return driver.CUresult.CUDA_SUCCESS, *answer(*arguments)

        monkeypatch.setattr(driver, name, call)
    return made


def test_peer_access_needs_every_card_and_every_pair(calls):
    assert peer_memory.lack_of_peer_access([0, 1, 1]) is None
    assert peer_memory.has_fast_links([0, 1])
    assert peer_memory.lack_of_peer_access([0, 2]) == "GPU 0 cannot read the memory of GPU 2"
    assert peer_memory.lack_of_peer_access([3]) == "GPU 3 cannot share its memory"


def test_parts_are_whole_pages_that_start_on_whole_rows(calls, monkeypatch):
    monkeypatch.setattr(peer_memory, "bytes_at", lambda address, size, device: torch.empty(size, device=device))
    trade = lambda descriptor: [os.dup(descriptor), os.dup(descriptor)]  # noqa: E731
    parts = peer_memory.map_parts(torch.device("meta", 5), PAGE + 1, 1600, trade)
    assert parts.shape == (3, 25 * PAGE)  # 1600 is 25 times a power of two.
    mapped = [
        (address, size, int(handle))
        for name, *rest in calls
        if name == "cuMemMap"
        for address, size, _, handle, _ in [rest]
    ]
    assert mapped == [(START + part * 25 * PAGE, 2 * PAGE, 1 + (part > 0)) for part in range(3)]
    (wanted,) = (call[2] for call in calls if call[0] == "cuMemCreate")
    assert {wanted.location.id, *(call[3][0].location.id for call in calls if call[0] == "cuMemSetAccess")} == {5}


def test_a_full_card_is_reported_as_torch_reports_it(calls, monkeypatch):
    monkeypatch.setattr(driver, "cuMemCreate", lambda *_: (driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None))
    with pytest.raises(torch.OutOfMemoryError):
        peer_memory.map_parts(torch.device("meta", 0), 1, 1, list)
