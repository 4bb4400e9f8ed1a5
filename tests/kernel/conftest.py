"""One guest at a time, with the checkout's agent in it, and its logs in the report of a failure."""

import pytest

from numafit_lab.guest import disk
from numafit_lab.guest.agent import Agent
from numafit_lab.guest.node import Guest
from tests.kernel import pools, workloads


@pytest.fixture(scope="session")
def guest(request):
    """An indirect parameter gives `Guest`'s keywords, and costs a boot."""
    built = disk.locate(request.config.rootpath / "requirements/runtime.txt")
    with Guest(built, **getattr(request, "param", {})) as guest:
        guest.write(workloads.PROBE_IN_GUEST, workloads.PROBE.read_text())
        yield guest


@pytest.fixture(scope="session")
def agent(guest):
    agent = Agent(guest, {"pools": pools.CONFIG})
    agent.service.start()
    guest.wait_ready()
    agent.wait_ready()
    return agent


@pytest.fixture
def start_pod(guest, agent):
    """Creates pods, with `Pod`'s arguments, that last until the test ends."""
    pools.wait_healthy(guest)
    started = []

    def start(*arguments, **spec):
        started.append(workloads.Pod(guest, *arguments, **spec))
        return started[-1]

    yield start
    workloads.remove(*started)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (guest := getattr(item, "funcargs", {}).get("guest")):
        report.sections.append(("console", guest.machine.log_tail(80)))
        for service in guest.services:
            report.sections.append((service.name, service.log_tail(40 if service.name == "agent" else 10)))
        for log in sorted(guest.share.glob("pods/*/*/*.log")):
            report.sections.append((str(log.relative_to(guest.share)), log.read_text()[-2000:]))
    return report
