"""The outside world of an isolated test: a name server, HTTP, HTTPS, a registry, an echo server and a proxy.

Each writes what it is asked to `asked.log`. `server.pem` has the key and certificate for HTTPS.
"""

import base64
import collections
import http.server
import json
import select
import socket
import socketserver
import ssl
import threading

ADDRESSES = {"inner.test": "127.0.0.1"}
OUTSIDE = "192.0.2.10"
CREDENTIALS = "Basic " + base64.b64encode(b"me:p@ss").decode()


def note(text):
    with open("asked.log", "a") as log:
        print(text, file=log)


class Names(socketserver.BaseRequestHandler):
    def handle(self):
        query, link = self.request
        labels, at = [], 12
        while query[at]:
            labels.append(query[at + 1 : at + 1 + query[at]].decode())
            at += 1 + query[at]
        name = ".".join(labels)
        note(f"dns {name}")
        exists = name.endswith(".test") and not name.startswith("proxied.")
        answers = exists and query[at + 2] == 1
        record = b"\xc0\x0c\0\x01\0\x01\0\0\0\0\0\x04" + socket.inet_aton(ADDRESSES.get(name, OUTSIDE))
        head = query[:2] + bytes([0x81, 0x80 if exists else 0x83, 0, 1, 0, answers, 0, 0, 0, 0])
        link.sendto(head + query[12 : at + 5] + record * answers, self.client_address)


class Web(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        note(f"http {self.headers['Host']} {self.path}")
        self.answer(200, f"hello {self.headers['Host']}\n")

    def answer(self, status, body, **headers):
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Registry(Web):
    """Serves the OCI layout in `layout` as the large registries do: for a token, by platform, and from another host.

    Each path is busy when it is first asked for, and each layer is cut off once.
    """

    asked = collections.Counter()

    def send_blob(self, blob):
        start = int((self.headers["Range"] or "=0-").split("=")[1][:-1])
        note(f"blob from {start}")
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(blob) - start)
        self.end_headers()
        self.close_connection = True
        self.wfile.write(blob[start:] if start else blob[:5000])

    def do_GET(self):
        given, name = self.headers["Authorization"], self.path.rsplit("/", 1)[1]
        self.asked[self.path] += 1
        if self.path.startswith(("/v2/", "/stored/")) and self.asked[self.path] == 1:
            self.answer(429 if len(self.asked) % 2 else 503, "")
        elif self.path.startswith("/token?"):
            is_known = given == CREDENTIALS and "scope=repository%3Ateam%2Fapp%3Apull" in self.path
            self.answer(200 if is_known else 401, json.dumps({"token": "granted"}))
        elif self.path.startswith("/stored/"):
            self.answer(400, "") if given else self.send_blob(open("layout/blobs/" + name.replace(":", "/"), "rb").read())
        elif not self.path.startswith("/v2/"):
            super().do_GET()
        elif given != "Bearer granted":
            self.answer(401, "", **{"WWW-Authenticate": 'Bearer realm="https://b.test/token",service="a.test"'})
        elif name == "latest":
            self.answer(307, "", Location="/v2/team/app/manifests/moved")
        elif name == "moved":
            own = json.load(open("layout/index.json"))["manifests"][0]
            entries = [own | {"digest": "sha256:" + "0" * 64}, own]
            platforms = [{"platform": {"os": "linux", "architecture": kind}} for kind in ["arm64", "amd64"]]
            self.answer(200, json.dumps({"manifests": [a | b for a, b in zip(entries, platforms)]}))
        else:
            self.answer(307, "", Location=f"https://b.test/stored/{name}")


class Proxy(Web):
    def admits(self):
        note(f"proxy {self.command} {self.path}")
        is_known = self.headers["Proxy-Authorization"] == CREDENTIALS
        return is_known or self.answer(407, "")

    def do_GET(self):
        if self.admits():
            self.answer(200, f"proxied {self.path}\n")

    def do_CONNECT(self):
        if self.admits():
            server = socket.create_connection((OUTSIDE, int(self.path.split(":")[1])))
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {server: self.connection, self.connection: server}
            while data := (source := select.select(list(other), [], [])[0][0]).recv(65536):
                other[source].sendall(data)
            self.close_connection = True


class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        while data := self.request.recv(65536):
            self.request.sendall(data)


socketserver.BaseServer.handle_error = lambda *_: None
secure = socketserver.ThreadingTCPServer(("", 443), Registry)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("server.pem")
context.sni_callback = lambda _link, name, _context: note(f"tls {name}")
secure.socket = context.wrap_socket(secure.socket, server_side=True, do_handshake_on_connect=False)
plain = [socketserver.ThreadingTCPServer(("", port), kind) for port, kind in [(80, Web), (7, Echo), (3128, Proxy)]]
for server in [secure, socketserver.UDPServer(("127.0.0.1", 53), Names), *plain]:
    threading.Thread(target=server.serve_forever).start()
note("started")
print("ready", flush=True)
