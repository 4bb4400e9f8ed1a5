"""Failures of writes, which a real API server cannot be made to time."""

import asyncio
import time

import pytest
from prometheus_client import CollectorRegistry

from numafit.kube.client import ApiError
from numafit_queues import steps
from numafit_queues.clerk import Clerk
from numafit_queues.metrics import Counters
from numafit_queues.repairs import Repairs
from numafit_queues.runner import Runner
from tests.unit.queues.office import Office, hold_for


class Refusing:
    def __init__(self, error):
        self.error, self.calls = error, 0

    async def send(self, *_, **__):
        self.calls += 1
        raise self.error


async def attempts(error, count, monkeypatch):
    """The office, the runner and its pauses, after so many turns of the controller's loop."""
    office, api, pauses = Office(), Refusing(error), []
    office.now = int(time.time())
    office.queue("q", 4)
    office.submit("job", "q", 4)

    async def pause(seconds):
        pauses.append(seconds)

    monkeypatch.setattr(asyncio, "sleep", pause)
    counters = Counters(CollectorRegistry())
    runner = Runner(office.world, None, Clerk(api, lambda: None), Repairs(office.world), counters)
    (grant,) = office.decide()
    for _ in range(count):
        office.ledger.settle()
        runner.attend(grant.request.id, office.now)
        await asyncio.wait(runner.tasks.values())
    assert api.calls == count
    return office, runner, pauses


@pytest.mark.parametrize("status", [None, 409, 429, 500, 503])
async def test_a_transient_error_is_retried_at_once_and_then_less_often_with_the_place_kept(
    status, monkeypatch
):
    office, runner, pauses = await attempts(ApiError("no", status), 10, monkeypatch)
    assert pauses == [0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.28, 2.56, 5, 5]
    assert (list(office.ledger.grants), runner.resting) == (["default/job"], {})


async def test_an_overloaded_server_gets_the_peace_that_it_asks_for(monkeypatch):
    assert (await attempts(ApiError("no", 429, 7), 1, monkeypatch))[2] == [7]


def test_a_job_may_use_its_reservation_after_the_quota_was_lowered():
    office = Office()
    office.queue("q", 8)
    office.reserve("mine", "q", 4, 2)
    office.run()
    office.queue("q", 4)
    office.submit("job", "q", 4, labels={"app": "mine"})
    (grant,) = office.decide()
    office.ledger.on_booking(None, hold_for(office, grant))
    office.ledger.settle()
    runner = Runner(office.world, None, None, Repairs(office.world), None)
    assert steps.of(runner._case(grant.request.id), office.now).step is steps.Step.RELEASE


async def test_a_refusal_gives_the_place_and_the_quota_back(monkeypatch):
    office, runner, _ = await attempts(ApiError("no", 403), 1, monkeypatch)
    office.ledger.settle()
    assert (office.ledger.used("q"), bool(office.world.cache.keeps)) == ({}, False)
    assert list(runner.resting) == ["default/job"]
