# Prints the settings, roles, schemas and rows of the PostgreSQL cluster in the directory $1, which is a throwaway copy.
set -eu
cd "$1"
version=$(tr -cd 0-9. <PG_VERSION)
PATH=/usr/lib/postgresql/$version/bin:/usr/pgsql-$version/bin:/usr/libexec/postgresql$version:$PATH
command -v postgres >/dev/null || { echo "PostgreSQL $version is not installed" >&2; exit 1; }

# A machine's fork has the server running on this very directory. A folder's live server runs on another one.
server=$(head -n 1 postmaster.pid 2>/dev/null | tr -cd 0-9)
if [ -n "$server" ] && [ "/proc/$server/cwd" -ef . ]; then
    kill -QUIT "$server"
    while [ "/proc/$server/cwd" -ef . ]; do sleep 0.1; done
fi
find . -maxdepth 2 -type f -name '*.conf' | sort | while IFS= read -r file; do
    awk -v name="${file#./}" '!/^[ \t]*(#|$)/ { print name ": " $0 }' "$file"
done
# Files that are not the server's own.
find . -maxdepth 1 -type f ! -name '*.conf' ! -name 'postmaster.*' | sort | while IFS= read -r file; do cksum "$file"; done
# The cluster's own settings could start programs or reach other servers, so none of them is used.
rm -f postmaster.pid postgresql.auto.conf standby.signal recovery.signal
work=$(mktemp -d)
echo 'host all all 127.0.0.1/32 trust' >"$work/hba"
cat >"$work/settings" <<END
listen_addresses = '127.0.0.1'
port = 54329
unix_socket_directories = ''
dynamic_shared_memory_type = mmap
fsync = off
autovacuum = off
jit = off
timezone = UTC
wal_level = logical
max_replication_slots = 100
max_logical_replication_workers = 0
max_prepared_transactions = 100
END
chmod 700 .
as_owner=
if [ "$(id -u)" = 0 ]; then
    [ "$(stat -c %u .)" != 0 ] || chown -R 65534 .
    chown -R "$(stat -c %u .)" "$work"
    as_owner="setpriv --reuid=$(stat -c %u .) --regid=$(stat -c %g .) --clear-groups"
fi
fail() { tail -n 3 "$work/log" >&2; exit 1; }
set -- -D "$PWD" -c "config_file=$work/settings" -c "hba_file=$work/hba"

# The name of the superuser is not known, and single-user mode needs none.
echo 'SELECT rolname FROM pg_authid WHERE oid = 10' | $as_owner postgres --single "$@" template1 >"$work/log" 2>&1 || fail
PGUSER=$(sed -n 's/.*rolname = "\(.*\)".*/\1/p' "$work/log")
export PGUSER PGHOST=127.0.0.1 PGPORT=54329 PGCLIENTENCODING=UTF8 PGSSLMODE=disable PGGSSENCMODE=disable
$as_owner postgres "$@" >"$work/log" 2>&1 &
server=$!
trap 'kill -QUIT $server; wait' EXIT
until pg_isready -q -d template1; do
    kill -0 $server 2>/dev/null || fail
    sleep 0.05
done

query() { psql -X -q -A -t -v ON_ERROR_STOP=1 "$@"; }
query -d template1 -c "SELECT 'role ' || rolname || ' ' || (to_jsonb(a) - 'oid' - 'rolname' - 'rolpassword')
    || coalesce(', password ' || left(md5(rolpassword), 8), '') FROM pg_authid a WHERE rolname !~ '^pg_'
    UNION ALL SELECT 'role ' || member::regrole || ' is in ' || roleid::regrole FROM pg_auth_members
    WHERE member::regrole::text !~ '^pg_' ORDER BY 1"
query -d template1 -c "SELECT datname FROM pg_database WHERE datallowconn AND NOT datistemplate ORDER BY 1" >"$work/databases"
while IFS= read -r PGDATABASE; do
    export PGDATABASE
    printf '\ndatabase %s\n' "$PGDATABASE"
    pg_dump --schema-only >"$work/schema" </dev/null
    sed -E '/^(--$|-- (Name|Dumped|PostgreSQL)|SET |SELECT pg_catalog|\\(un)?restrict |$)/d' "$work/schema"
    # Each row starts with its table, and is in the order of its key, so that an updated row faces its old self. A digest
    # stands for the rows of a table that is too large to list.
    query <<'END'
SELECT format(
    $$SELECT %1$L || ': ' || count(*) || CASE WHEN count(*) = 1 THEN ' row' ELSE ' rows' END
            || CASE WHEN count(*) > 20000 THEN ', of which 20000 are listed; digest ' || sum(hashtext(t.*::text)) ELSE '' END
        || %2$L FROM ONLY %1$s t$$, name, remark),
    format($$SELECT %1$L || ' ' || to_json(t.*) FROM ONLY %1$s t ORDER BY %2$s LIMIT 20000$$, name, coalesce(key, 't.*::text'))
FROM (
    SELECT c.oid::regclass::text AS name,
        CASE relpersistence WHEN 'u' THEN '; unlogged, so a copy of a running server has none' ELSE '' END AS remark, (
        SELECT string_agg('t.' || quote_ident(attname), ', ' ORDER BY attnum) FROM pg_index
        JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY (indkey) WHERE indrelid = c.oid AND indisprimary
    ) AS key
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind = 'r' AND relpersistence != 't' AND nspname !~ '^pg_|^information_schema$'
) AS tables ORDER BY name \gexec
END
done <"$work/databases"
