"""The shop's settings."""

DATABASE = "data/shop.db"
PORT = 8000
CURRENCY = "EUR"
TAX_RATE = 0.20
FREE_SHIPPING_FROM = 50
