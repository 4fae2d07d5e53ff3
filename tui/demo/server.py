"""Answers with the number of orders on disk and of carts in Redis."""

import socket
import sqlite3
from socketserver import StreamRequestHandler, TCPServer

import config

redis = socket.create_connection(("localhost", 6379))


class Status(StreamRequestHandler):
    def handle(self):
        while self.rfile.readline().strip():
            pass
        (orders,) = sqlite3.connect(config.DATABASE).execute("SELECT count(*) FROM orders").fetchone()
        redis.sendall(b"DBSIZE\r\n")
        carts = int(redis.recv(64)[1:])
        self.wfile.write(f"HTTP/1.0 200 OK\r\n\r\n{orders} orders, {carts} open carts\n".encode())


TCPServer(("127.0.0.1", config.PORT), Status).serve_forever()
