# Checks the shop's settings and its data.
status=0
expect() {
    if [ "$2" = "$3" ]; then
        printf '\033[32mPASS\033[0m %s\n' "$1"
    else
        printf '\033[1;31mFAIL\033[0m %s: expected \033[32m%s\033[0m, found \033[31m%s\033[0m\n' "$1" "$2" "$3"
        status=1
    fi
}
setting() { sed -n "s/^$1 = //p" config.py; }
present() { if [ -e "$1" ]; then echo present; else echo missing; fi; }

expect "prices are in euros" '"EUR"' "$(setting CURRENCY)"
expect "the shop listens on its port" 8000 "$(setting PORT)"
expect "tax is a fifth of the price" 0.20 "$(setting TAX_RATE)"
expect "the orders are kept" present "$(present data)"
expect "the secret is kept" present "$(present .env)"
exit $status
