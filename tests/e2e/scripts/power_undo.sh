# Checks a repository and a database, then undoes and redoes one step in them until their disk fails.
# Its argument is how many undos and redos have been reported so far. It prints a line for each new one.
set -e
export BELAY_HOME=/mnt/store BELAY_CONFIG=/opt/config.toml
export GIT_{AUTHOR,COMMITTER}_NAME=belay GIT_{AUTHOR,COMMITTER}_EMAIL=belay@example.com
mount /dev/vdb /mnt
cd /mnt/app
sql() {
    python3 -ISc 'import sqlite3, sys
db = sqlite3.connect("app.db", isolation_level=None)
for statement in sys.argv[1:]: print(*db.execute(statement))' "$@"
}
look() { cat a; git for-each-ref; git stash list; git ls-files -s; find .git -name '*.lock'; sql 'SELECT * FROM t'; }
fail() { echo "$1" >&2; exit 1; }

if [ ! -e /mnt/done ]; then
    seq 9 >a; echo 'app.db*' >.gitignore
    git init -qb main; git add -A; git commit -qm start; git branch old
    sed -i s/2/two/ a; git commit -qam second; echo stashed >>a; git stash -q
    sql 'PRAGMA journal_mode = wal' 'CREATE TABLE t (n INTEGER PRIMARY KEY)' 'INSERT INTO t VALUES (1)' >&2
    /opt/belay sandbox create app --folder . >&2
    export -f sql
    /opt/belay exec -- bash -c 'git reset -q --hard HEAD~1; git branch -D old; git stash drop; sql "DELETE FROM t"' >&2
    sed -i s/8/later/ a; git branch mine; git reflog expire --expire=now --all; git gc -q --prune=now
    sql 'INSERT INTO t VALUES (2)' >&2
    look >/mnt/done
    /opt/belay undo -y >&2
    look >/mnt/undone
fi

# Both are sound even before belay has run again.
git fsck --full --no-dangling >&2
[ "$(sql 'PRAGMA integrity_check')" = "('ok',)" ] || fail 'the database is damaged'
steps=$(/opt/belay step ls --json | tr -d ' ')
[[ $steps = *'"undone":true'* ]] && state=undone || state=done
look | diff /mnt/$state - >&2
[ -z "$(find . -name '.belay-*')" ] || fail 'spare files are left'
(($(/opt/belay log --json | grep -cE '"kind": ?"(undo|redo)"') > $1)) || fail 'a reported undo or redo is lost'
/opt/belay check >&2
sync
echo ready
read -r
while :; do
    [ $state = done ] && verb=undo state=undone || verb=redo state=done
    /opt/belay $verb -y >&2
    # The disk must still have been there when belay reported.
    dd if=/dev/vdb of=/dev/null iflag=direct bs=4096 count=1 status=none
    echo $verb
done
