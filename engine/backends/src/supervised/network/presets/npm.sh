npm config list --long --no-update-notifier --logs-max=0 ${1:+--userconfig=/dev/null} | grep -E '^(@[^ ]*:)?registry = '
