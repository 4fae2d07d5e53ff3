# Starts the shop in the background, and waits until it answers.
setsid python3 server.py >/dev/null 2>&1 &
curl -fsS --retry 60 --retry-delay 1 --retry-connrefused localhost:8000
