"""Other users of the machine can neither command a local sweep nor watch it."""

import http.client
import ssl

import distributed
import pytest

from rgpr_lab.runner.sweeps import cluster


def test_the_scheduler_admits_nobody_without_its_keys():
    other_keys = distributed.Security.temporary()
    with cluster.connect(None, 1) as client:
        assert client.submit(abs, -2).result() == 2
        about = client.scheduler_info()
        addresses = [about["address"], *about["workers"]]
        assert all(address.startswith("tls://127.0.0.1:") for address in addresses)
        with pytest.raises(OSError, match="closed|Timed out"):
            distributed.Client(about["address"].replace("tls:", "tcp:"), timeout=0.5)
        with pytest.raises((OSError, ssl.SSLError, distributed.comm.core.FatalCommClosedError)):
            distributed.Client(about["address"], timeout=0.5, security=other_keys)
        page = http.client.HTTPConnection("127.0.0.1", about["services"]["dashboard"], timeout=5)
        page.request("GET", "/json/identity.json")
        assert page.getresponse().status == 404
        page.close()
