cargo=$(rustup which cargo || command -v cargo) || exit 0
home=${CARGO_HOME:-$HOME/.cargo}
[ -n "$1" ] || configured=$(cat "$home/config.toml" "$home/config" /.cargo/config.toml | grep -v '^ *#')
echo "$configured" | grep -E '(^|[ .{,])(index|registry) *='
echo "$configured" | grep -q 'replace-with' && exit 0
# The default index is built in. It names the host for downloads, which is one of its siblings.
grep -ao 'sparse+https://index\.[a-z.]*/' "$cargo" | sed 's|//index\.|//*.|'
