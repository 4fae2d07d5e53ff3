has() { command -v "$1" > /dev/null; }
if has apt-get; then
    export DEBIAN_FRONTEND=noninteractive
    apt-get -qq update && apt-get -qq install -y --no-install-recommends -o Dpkg::Options::=--force-unsafe-io nodejs npm ca-certificates
elif has apk; then
    apk add --no-cache nodejs npm bash
elif has dnf; then
    dnf install -y nodejs npm
elif has yum; then
    yum install -y nodejs npm
else
    echo 'error: the image has no apt-get, apk, dnf or yum' >&2
    exit 1
fi
