"""A development server that keeps its database open, logs each request and reads pricing.py again for each."""
import http.server
import os
import runpy
import signal
import sqlite3

db = sqlite3.connect("shop.db", isolation_level=None, timeout=60)
db.executescript("PRAGMA journal_mode = wal; CREATE TABLE orders (id INTEGER PRIMARY KEY AUTOINCREMENT, item)")


class Shop(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        db.execute("INSERT INTO orders (item) VALUES (?)", [self.rfile.read(int(self.headers["Content-Length"])).decode()])
        self.answer("")

    def do_GET(self):
        if self.path == "/stop":
            os._exit(0)
        elif self.path == "/total":
            self.answer(str(runpy.run_path("pricing.py")["total"](100)))
        else:
            self.answer(" ".join(item for item, in db.execute("SELECT item FROM orders ORDER BY id")))

    def answer(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())


# So that it does not outlive a test that fails.
signal.alarm(400)
http.server.HTTPServer(("127.0.0.1", 8702), Shop).serve_forever()
