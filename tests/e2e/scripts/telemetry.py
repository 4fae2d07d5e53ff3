"""OpenTelemetry's own SDK and protobuf classes, as the other end of belay's OTLP."""
import base64
import gzip
import http.server
import importlib
import json
import os
import sys
import threading
import urllib.request

EXPORTERS = {"protobuf": "proto.http", "json": "json.http", "grpc": "proto.grpc"}


def tracer(service, transport):
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor

    exporter = importlib.import_module(f"opentelemetry.exporter.otlp.{EXPORTERS[transport]}.trace_exporter")
    provider = TracerProvider(resource=Resource.create({"service.name": service}))
    provider.add_span_processor(SimpleSpanProcessor(exporter.OTLPSpanExporter()))
    return provider.get_tracer("tests")


def send(transport):
    from opentelemetry.trace import SpanKind

    attributes = {"sizes": [1, 2], "none": [], "ratio": 0.5, "db.password": "hunter2"}
    with tracer(transport, transport).start_as_current_span("sent", kind=SpanKind.SERVER, attributes=attributes) as span:
        span.add_event("midway", {"done": True})


def services():
    """Two processes that stay behind: `shop` on port 8001 asks `stock` on 8002."""
    from opentelemetry import propagate

    tracer("warm", "json")
    for name, port, onward in [("shop", 8001, 8002), ("stock", 8002, None)]:

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                with own.start_as_current_span(f"GET {name}", propagate.extract(self.headers)):
                    if onward:
                        propagate.inject(headers := {})
                        urllib.request.urlopen(urllib.request.Request(f"http://127.0.0.1:{onward}", headers=headers))
                self.send_response(200)
                self.end_headers()

        server = http.server.HTTPServer(("127.0.0.1", port), Handler)
        if os.fork() == 0:
            own = tracer(name, "json")
            server.serve_forever()


def with_bytes_for_ids(value):
    """OTLP's JSON differs from protobuf's own in this alone."""
    if isinstance(value, list):
        return [with_bytes_for_ids(item) for item in value]
    if not isinstance(value, dict):
        return value
    is_id = lambda key: key in ("traceId", "spanId", "parentSpanId")
    return {key: base64.b64encode(bytes.fromhex(own)).decode() if is_id(key) else with_bytes_for_ids(own) for key, own in value.items()}


def show(data, is_json, key=None):
    from google.protobuf import json_format
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    request = ExportTraceServiceRequest()
    json_format.ParseDict(with_bytes_for_ids(json.loads(data)), request) if is_json else request.ParseFromString(data)
    for resource in request.resource_spans:
        service = next(pair.value.string_value for pair in resource.resource.attributes if pair.key == "service.name")
        for span in (span for scope in resource.scope_spans for span in scope.spans):
            took = span.end_time_unix_nano - span.start_time_unix_nano
            fields = {"service": service, "span_id": span.span_id.hex(), "name": span.name, "kind": span.kind, "took": took, "key": key}
            os.write(sys.stdout.fileno(), json.dumps(fields).encode() + b"\n")


def decode(path):
    show(open(path, "rb").read(), path.endswith(".json"))


def collect(heard):
    """A collector on 4318 for HTTP, on 4319 for HTTPS, and on 4317 for gRPC. Its first answer over HTTP is `try again`."""
    import ssl
    from concurrent.futures import ThreadPoolExecutor

    import grpc

    refusals = [503]

    class Handler(http.server.BaseHTTPRequestHandler):
        log_message = lambda *_: None

        def do_POST(self):
            data, status = self.rfile.read(int(self.headers["content-length"])), refusals.pop() if refusals else 200
            if status == 200 and self.path == "/v1/traces":
                data = gzip.decompress(data) if self.headers["content-encoding"] == "gzip" else data
                show(data, self.headers["content-type"] == "application/json", self.headers["x-key"])
            self.send_response(status)
            self.end_headers()

    def export(data, context):
        show(data, False, dict(context.invocation_metadata()).get("x-key"))
        return b""

    methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
    server = grpc.server(ThreadPoolExecutor(), [grpc.method_handlers_generic_handler("opentelemetry.proto.collector.trace.v1.TraceService", methods)])
    server.add_insecure_port("127.0.0.1:4317")
    server.start()
    plain, secure = [http.server.ThreadingHTTPServer(("127.0.0.1", port), Handler) for port in (4318, 4319)]
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("../collector.pem", "../collector.key")
    secure.socket = tls.wrap_socket(secure.socket, server_side=True)
    threading.Thread(target=secure.serve_forever).start()
    print("ready", flush=True)
    os.dup2(os.open(heard, os.O_WRONLY | os.O_CREAT | os.O_APPEND), sys.stdout.fileno())
    plain.serve_forever()


def misbehave():
    """Prints the status that each bad request gets."""
    import http.client
    import zlib
    from concurrent.futures import ThreadPoolExecutor

    import grpc
    from google.rpc.status_pb2 import Status

    def post(body, kind="application/x-protobuf", path="/v1/traces", method="POST", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", 4318)
        connection.request(method, path, body, {"content-type": kind, **{name.replace("_", "-"): own for name, own in headers.items()}})
        reply = connection.getresponse()
        answer = reply.read()
        if reply.status != 200:
            assert json.loads(answer)["message"] if kind == "application/json" else Status.FromString(answer).message
        return reply.status, answer

    def call(data, **options):
        with grpc.insecure_channel("127.0.0.1:4317", **options) as channel:
            try:
                channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")(data)
            except grpc.RpcError as error:
                return error.code().name
        return "OK"

    packer, megabyte = zlib.compressobj(wbits=31), bytes(1 << 20)
    bomb = b"".join(packer.compress(megabyte) for _ in range(64)) + packer.flush()
    crowd = b"\x0a\x00" * (8 << 20)
    no_ids = json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [{"name": "x"}]}]}]})
    with ThreadPoolExecutor(32) as pool:
        bombs = set(pool.map(lambda _: post(bomb * 64, content_encoding="gzip")[0], range(32)))
    json.dump({
        "empty": post(b"")[0],
        "empty json": post(b"{}", "application/json; charset=utf-8")[1].decode(),
        "no ids": json.loads(post(no_ids, "application/json")[1])["partialSuccess"]["rejectedSpans"],
        "metrics": post(b"{}", "application/json", "/v1/metrics")[0],
        "large": post(megabyte * 70)[0],
        "large in chunks": post(megabyte for _ in range(300))[0],
        "bombs of 4 GiB": list(bombs),
        "crowd": post(crowd)[0],
        "malformed": [post(b"\xff\xff\xff")[0], post(b"{", "application/json")[0], post(b"[" * 100_000, "application/json")[0]],
        "false gzip": post(b"plain", content_encoding="gzip")[0],
        "unsupported": [post(b"x", "text/plain")[0], post(b"x", content_encoding="br")[0]],
        "elsewhere": [post(b"", path="/")[0], post(None, method="GET")[0]],
        "grpc": [call(b""), call(b"\xff\xff\xff"), call(megabyte * 70), call(megabyte * 200, compression=grpc.Compression.Gzip)],
    }, sys.stdout)


globals()[sys.argv[1]](*sys.argv[2:])
