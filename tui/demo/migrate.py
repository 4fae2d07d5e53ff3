"""A migration that does more than it should."""

import sqlite3

import config

with sqlite3.connect(config.DATABASE) as db:
    db.execute("UPDATE products SET price = round(price) WHERE price < 10")
    db.execute("DELETE FROM products WHERE name LIKE 'h%'")
    db.execute("INSERT INTO products (name, price) VALUES ('test', 0)")
    db.execute("DROP TABLE orders")
