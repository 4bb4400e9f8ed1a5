import json
import math

import pytest

from numafit.errors import NumafitError
from numafit_lab.runtime import records
from numafit_proto import cri_pb2 as cri


def request(*cdi_names):
    config = cri.ContainerConfig(
        devices=[cri.Device(container_path="/dev/plain")],
        CDI_devices=[cri.CDIDevice(name=name) for name in cdi_names],
    )
    return cri.CreateContainerRequest(config=config)


def write_spec(path, *nodes):
    devices = [
        {"name": str(i), "containerEdits": {"deviceNodes": [{"path": node}]}} for i, node in enumerate(nodes)
    ]
    common = {"env": ["MODE=a=b"], "deviceNodes": [{"path": "/dev/ctl"}]}
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps({"kind": "example.com/gpu", "containerEdits": common, "devices": devices}))


def test_cdi_names_become_variables_and_device_files(tmp_path):
    write_spec(tmp_path / "etc/cdi/gpu.yaml", "/dev/stale", "/dev/gpu1", "/dev/unused")
    write_spec(tmp_path / "var/run/cdi/gpu.json", "/dev/gpu0")
    (tmp_path / "etc/cdi/broken.json").write_text("{")
    record = records.record(request("example.com/gpu=0", "example.com/gpu=1"), tmp_path)
    assert record["devices"] == ["/dev/plain", "/dev/ctl", "/dev/gpu0", "/dev/gpu1"]
    assert record["env"] == {"MODE": "a=b"}


def test_an_unknown_cdi_name_fails_the_container(tmp_path):
    with pytest.raises(NumafitError, match=r"unresolvable CDI device example\.com/gpu=0"):
        records.record(request("example.com/gpu=0"), tmp_path)


@pytest.mark.parametrize(
    ("env", "is_init", "expected"),
    [
        pytest.param({}, False, (math.inf, 0), id="app container runs on"),
        pytest.param({}, True, (0, 0), id="init container ends at once"),
        pytest.param({"LAB_EXIT_AFTER": "inf"}, True, (math.inf, 0), id="init container held"),
        pytest.param({"LAB_EXIT_AFTER": "1.5", "LAB_EXIT_CODE": "3"}, False, (1.5, 3), id="both given"),
        pytest.param({"LAB_EXIT_CODE": "3"}, False, (0, 3), id="a code alone means now"),
    ],
)
def test_planned_exit(env, is_init, expected):
    assert records.planned_exit(env, is_init=is_init) == expected


@pytest.mark.parametrize(
    "env", [{"LAB_EXIT_AFTER": "soon"}, {"LAB_EXIT_AFTER": "-1"}, {"LAB_EXIT_CODE": "256"}]
)
def test_a_bad_plan_is_refused(env):
    with pytest.raises(NumafitError, match="LAB_EXIT_AFTER must be"):
        records.planned_exit(env, is_init=False)
