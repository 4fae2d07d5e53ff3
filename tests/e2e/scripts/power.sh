# Works on a folder and its store until their disk fails. Arguments: a seed, then the labels that are saved.
# Each line is printed only once it is true.
set -e
export BELAY_HOME=/mnt/store BELAY_CONFIG=/opt/config.toml
RANDOM=$1 round=$1 labels=("${@:2}")
mount /dev/vdb /mnt
cd /mnt/app
sums() { sha256sum -- * 2>&1 | sha256sum; }
save() {
    /opt/belay checkpoint app --label "$1" >&2
    labels+=("$1")
    # After the cut a file that was not cached cannot be read.
    local files=$(sums)
    dd if=/dev/vdb of=/dev/null iflag=direct bs=4096 count=1 status=none
    echo "saved $1 $files"
}

/opt/belay sandbox create app --folder . >&2 || true
save "c$round-0"
echo "ready $(sums) $(ls -A | xargs)"
read -r
for ((step = 1; ; step++)); do
    echo writing
    # In place, so that nothing orders its bytes before its stamp.
    printf %08d $RANDOM 1<>place
    seq $RANDOM 40000 >"file$((RANDOM % 4))"
    ((RANDOM % 3)) || rm -f "file$((RANDOM % 4))"
    save "c$round-$step"
    if ((RANDOM % 2)); then
        target=${labels[-1 - RANDOM % (${#labels[@]} < 3 ? 1 : 3)]}
        # A rewind syncs what it writes, and not what it finds in place.
        sync -- *
        echo "rewinding $target"
        /opt/belay rewind app --to "$target" -y >&2
        echo "rewound $target"
    fi
    while ((${#labels[@]} > 4)); do
        echo "removing ${labels[0]}"
        /opt/belay checkpoint rm app "${labels[0]}" -y >&2
        labels=("${labels[@]:1}")
    done
done
