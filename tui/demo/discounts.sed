s/^def total(lines):/def discount(amount, coupon):\
    rate = config.COUPONS.get(coupon, 0)\
    return amount * rate\
\
\
def total(lines, coupon=None):/
s/with tax and shipping/with coupon, tax and shipping/
s/^    amount = subtotal(lines)/&\
    amount -= discount(amount, coupon)/
s/return 4.90/return 3.50/
s/^def receipt(lines):/def receipt(lines, coupon=None):/
s/Total: {total(lines)}/Total: {total(lines, coupon)}/
s/^    assert total(cart) == 60/&\
    assert total(cart, "SPRING") == 54/
s/^FREE_SHIPPING_FROM = 50/FREE_SHIPPING_FROM = 40\
COUPONS = {"SPRING": 0.10}/
