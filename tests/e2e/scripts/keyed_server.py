"""An API that wants a key, on 8443 with TLS and on 8080 without, a server with a wrong certificate on 8444, and a proxy
on 3128. It runs in the directory that has the certificates, and notes there all that it hears."""

import base64, gzip, http.server, os, select, socket, ssl, subprocess, threading, time

KEY = open("key").read().strip()


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for name, value in [("Content-Length", len(body)), *headers]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        scheme, _, given = self.headers.get("Authorization", "").partition(" ")
        given = base64.b64decode(given).decode().partition(":")[2] if scheme == "Basic" else given
        with open("heard.log", "a") as log:
            print(self.headers["Host"], self.path, given, body[:200], file=log)
        if self.path.startswith("/quote"):
            quoted = f"{self.path} {self.headers['Authorization']}\n".encode()
            if "gzip" in self.headers.get("Accept-Encoding", ""):
                return self.answer(200, gzip.compress(quoted), [("Content-Encoding", "gzip")])
            return self.answer(200, quoted, [("X-Key", given)])
        if given != KEY:
            return self.answer(401, b"wrong key\n", [("WWW-Authenticate", 'Basic realm="api"')])
        if self.path.startswith("/repository.git"):
            return self.git(body)
        if self.path == "/socket":
            self.wfile.write(b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nfirst\n")
            self.wfile.write(self.rfile.readline().upper())
            self.close_connection = True
        elif self.path == "/stream":
            # The rest comes only once the client has shown that it has the beginning.
            self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n6\r\nfirst\n\r\n")
            while not os.path.exists("../project/seen"):
                time.sleep(0.01)
            for piece in [KEY[:20], KEY[20:] + "\n", ""]:
                self.wfile.write(f"{len(piece):x}\r\n{piece}\r\n".encode())
                time.sleep(0.05)
        else:
            self.answer(200, b"welcome\n")

    do_POST = do_GET

    def git(self, body):
        path, _, query = self.path.partition("?")
        variables = dict(os.environ, GIT_PROJECT_ROOT=".", GIT_HTTP_EXPORT_ALL="1", REMOTE_USER="belay", PATH_INFO=path)
        variables.update(QUERY_STRING=query, REQUEST_METHOD=self.command, CONTENT_TYPE=self.headers.get("Content-Type", ""))
        printed = subprocess.run(["git", "http-backend"], input=body, env=variables, capture_output=True).stdout
        head, _, body = printed.partition(b"\r\n\r\n")
        self.answer(200, body, [line.split(": ", 1) for line in head.decode().splitlines()])

    def do_CONNECT(self):
        with open("heard.log", "a") as log:
            print("proxied", self.path, file=log)
        ends = [self.connection, socket.create_connection(("127.0.0.1", int(self.path.split(":")[1])))]
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        while data := (source := select.select(ends, [], [])[0][0]).recv(65536):
            ends[1 - ends.index(source)].sendall(data)
        self.close_connection = True


for port, certificate in [(8443, "server.pem"), (8444, "stranger.pem"), (8080, None), (3128, None)]:
    server = http.server.ThreadingHTTPServer(("", port), Handler)
    if certificate:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate)
        server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    threading.Thread(target=server.serve_forever).start()
print("ready", flush=True)
