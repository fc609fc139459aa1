"""A gNMI server on the stubs that pygnmi generates from OpenConfig's protocol file.

It writes each request to the file `requests`, and answers with a value of every type.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf.text_format import MessageToString
from pygnmi.spec.v080 import gnmi_pb2, gnmi_pb2_grpc

VALUES = {
    "text": {"string_val": "up"},
    "signed": {"int_val": -5},
    "unsigned": {"uint_val": 2**64 - 1},
    "truth": {"bool_val": True},
    "single": {"float_val": 0.5},
    "double": {"double_val": 1.25},
    "decimal": {"decimal_val": {"digits": 125, "precision": 1}},
    "ascii": {"ascii_val": "plain"},
    "bytes": {"bytes_val": b"\x01\x02"},
    "list": {"leaflist_val": {"element": [{"int_val": 1}, {"string_val": "two"}]}},
    "json": {"json_val": b'{"a": {"b": 1}}'},
    "ietf": {"json_ietf_val": b'{"m:c": "2"}'},
}


class Server(gnmi_pb2_grpc.gNMIServicer):
    def Subscribe(self, requests, context):
        login = dict(context.invocation_metadata())
        for request in requests:
            with open("requests", "a") as file:
                file.write(f"{login['username']} {login['password']} {MessageToString(request, as_one_line=True)}\n")
            if request.HasField("subscribe"):
                yield gnmi_pb2.SubscribeResponse(update={
                    "timestamp": 42,
                    "prefix": {"target": "box", "elem": [{"name": "port", "key": {"id": "7"}}]},
                    "update": [{"path": {"elem": [{"name": name}]}, "val": value} for name, value in VALUES.items()],
                    "delete": [{"elem": [{"name": "gone"}]}],
                })
            yield gnmi_pb2.SubscribeResponse(sync_response=True)


server = grpc.server(ThreadPoolExecutor(8))
gnmi_pb2_grpc.add_gNMIServicer_to_server(Server(), server)
server.add_insecure_port(f"127.0.0.1:{sys.argv[1]}")
server.start()
server.wait_for_termination()
