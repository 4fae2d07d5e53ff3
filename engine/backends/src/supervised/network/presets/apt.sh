# The host's sources say nothing of an image's.
[ -z "$1" ] || exit 0
apt-get update --print-uris
grep -hv '^#' /etc/apt/mirrors/*
