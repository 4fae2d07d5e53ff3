"""Stands before the S3 server on port 9000, on port 9001. While the file given has a number above 0, it counts that down
and answers a PUT with 503. It also answers 503 to each manifest that was written, as when only the answer is lost."""
import http.client
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

FAILURES, COUNTING = Path(sys.argv[1]), threading.Lock()
SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"


class Relay(BaseHTTPRequestHandler):
    def relay(self):
        server = http.client.HTTPConnection("127.0.0.1", 9000)
        server.request(self.command, self.path, self.rfile.read(int(self.headers.get("Content-Length", 0))), self.headers)
        answer = server.getresponse()
        status, headers, body = answer.status, answer.getheaders(), answer.read()
        with COUNTING:
            left = int(FAILURES.read_text())
            if self.command == "PUT" and left > 0:
                FAILURES.write_text(str(left - 1))
                status, headers, body = 503, [], SLOW_DOWN
            if self.command == "PUT" and left == 0 and "/manifests/" in self.path and status == 200:
                status, headers, body = 503, [], SLOW_DOWN
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_PUT = do_POST = do_DELETE = relay


server = ThreadingHTTPServer(("127.0.0.1", 9001), Relay)
print("ready", flush=True)
server.serve_forever()
