# Builds the shop's own libraries and installs them, as Debian packages or into .venv.
# Usage: sh install.sh deb|venv NAME=VERSION...
set -eu
target=$1
shift
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT

for wanted in "$@"; do
    name=${wanted%=*} version=${wanted#*=}
    if [ "$target" = deb ]; then
        site=$build/$name/usr/lib/python3/dist-packages
    else
        site=.venv/lib/python3/site-packages
    fi
    info=$site/$name-$version.dist-info
    rm -rf "$site/$name"-*.dist-info
    mkdir -p "$info"
    echo "VERSION = \"$version\"" >"$site/$name.py"
    printf 'Metadata-Version: 2.1\nName: %s\nVersion: %s\n' "$name" "$version" >"$info/METADATA"
    echo "$name.py,," >"$info/RECORD"
    if [ "$target" = deb ]; then
        mkdir "$build/$name/DEBIAN"
        printf 'Package: python3-%s\nVersion: %s-1\nArchitecture: all\nMaintainer: belay\nDescription: part of the demo\n' \
            "$name" "$version" >"$build/$name/DEBIAN/control"
        dpkg-deb -Znone --build "$build/$name" "$build/$name.deb"
    fi
done
if [ "$target" = deb ]; then
    dpkg -i "$build"/*.deb
fi
