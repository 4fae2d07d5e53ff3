"""Fills the database, and puts some open carts into Redis."""

import os
import socket
import sqlite3

import config

PRODUCTS = [("rope", 40.0), ("chalk", 5.0), ("harness", 65.0), ("helmet", 55.0), ("carabiner", 9.5), ("sling", 7.0)]

os.makedirs("data/invoices", exist_ok=True)
with sqlite3.connect(config.DATABASE) as db:
    db.execute("CREATE TABLE products (id INTEGER PRIMARY KEY, name TEXT, price REAL)")
    db.execute("CREATE TABLE orders (id INTEGER PRIMARY KEY, product INTEGER, quantity INTEGER)")
    db.executemany("INSERT INTO products (name, price) VALUES (?, ?)", PRODUCTS)
    for order in range(1, 13):
        db.execute("INSERT INTO orders VALUES (?, ?, ?)", (order, order % 6 + 1, order % 3 + 1))
        with open(f"data/invoices/{order:04}.txt", "w") as invoice:
            print(f"Order {order}: {order % 3 + 1} x {PRODUCTS[order % 6][0]}", file=invoice)

with socket.create_connection(("localhost", 6379)) as redis:
    redis.sendall(b"MSET cart:1 rope cart:2 helmet cart:3 chalk\r\n")
    redis.recv(64)
