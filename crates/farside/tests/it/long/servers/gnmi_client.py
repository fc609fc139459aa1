"""Reads a simulated router with pygnmi, and prints what it got."""

import json
import sys

from pygnmi.client import gNMIclient

MTU = "/interfaces/interface[name=ethernet-1/2]/state/mtu"


def request(list_mode, encoding="proto", path=MTU, **more):
    return {"mode": list_mode, "encoding": encoding, "subscription": [{"path": path, **more}]}


def first(message):
    return [message["update"].get("prefix"), message["update"]["update"][0]]


with gNMIclient(("127.0.0.1", sys.argv[1]), username="u", password="horse", insecure=True) as router:
    said = {"encodings": router.capabilities()["supported_encodings"]}
    said["once"] = first(next(router.subscribe2(subscribe=request("once"))))
    said["json_ietf"] = first(next(router.subscribe2(subscribe=request("once", "json_ietf"))))
    polled = router.subscribe2(subscribe=request("poll"))
    said["poll"] = first([polled.get_update(60) for _ in range(2)][-1])
    sampled = router.subscribe2(subscribe=request("stream", mode="sample", sample_interval=100_000_000))
    said["stream"] = first([sampled.get_update(60) for _ in range(3)][-1])
    changes = router.subscribe2(subscribe=request("stream", path="/interfaces/interface/state/oper-status", mode="on_change"))
    gone = next(change for change in changes if change.get("update", {}).get("delete"))
    said["deleted"] = gone["update"]["delete"][0]["path"]
    print(json.dumps(said), flush=True)
    for stream in (polled, sampled, changes):
        stream.close()
