"""Prices for the shop. Run this file to check them."""

from dataclasses import dataclass

import config


@dataclass
class Line:
    product: str
    price: float
    quantity: int = 1


def subtotal(lines):
    return sum(line.price * line.quantity for line in lines)


def shipping(amount):
    if amount >= config.FREE_SHIPPING_FROM:
        return 0
    return 4.90


def total(lines):
    """The price with tax and shipping."""
    amount = subtotal(lines)
    tax = amount * config.TAX_RATE
    return round(amount + tax + shipping(amount), 2)


def receipt(lines):
    rows = [line.product for line in lines]
    rows.append(f"Total: {total(lines)}")
    return "\n".join(rows)


if __name__ == "__main__":
    cart = [Line("rope", 40), Line("chalk", 5, 2)]
    assert total(cart) == 60
