//! Real work in a machine: package managers, builds in a mount, a database and a container.

use belay_tests::World;

use crate::fields;

fn machine(flags: &str) -> World {
    let world = World::with_tools().unprivileged();
    world.run(&format!("sandbox create web {flags}"));
    world
}

#[test]
fn apt_pip_and_npm_install_through_their_presets_and_a_rewind_takes_it_back() {
    let world = machine("--allow @apt --allow @pip --allow @npm");
    // Only the one index that is needed, since unpacking them is slow under emulation.
    world.inside("web", "sed -i '2,$d' /etc/apt/sources.list; apt-get -qq -o Acquire::Languages=none update; apt-get -qq install -y hello");
    world.inside("web", "pip install -q --break-system-packages six==1.16.0 --ignore-installed");
    world.inside("web", "npm install --global --no-audit --no-fund is-number@7.0.0");
    let diff = world.json("diff web");
    assert_eq!(
        fields(&diff["packages"], &["ecosystem", "name", "change"]),
        ["deb hello added", "pypi six added", "npm is-number added"]
    );
    assert!(
        fields(&world.json("sandbox show web")["contacts"], &["allowed"])
            .iter()
            .all(|allowed| allowed == "true")
    );
    assert_eq!(world.inside("web", "hello"), "Hello, world!");

    world.run("rewind web -y");
    assert_eq!(
        world.inside("web", "find /usr/bin /usr/local -name hello -o -name 'six*' -o -name is-number"),
        ""
    );
    assert_eq!(world.json("diff web")["packages"], serde_json::json!([]));
}

#[test]
fn git_npm_a_compiler_and_sqlite_work_in_a_mount_and_the_host_sees_the_same_bytes() {
    let world = machine("--mount .:/work --allow @npm");
    world.sh(
        r#"git init -q origin; cd origin; echo 'int main(void) { return 42; }' > main.c; printf 'all: main\n' > Makefile
        git add .; git -c user.name=belay -c user.email=belay@example.com commit -qm first"#,
    );
    let digest = "find . -type f -print0 | LC_ALL=C sort -z | xargs -0 md5sum | md5sum";
    let inside = world.inside(
        "web",
        &format!(
            r#"cd /work; git clone -q origin app; cd app; make -s; ./main || test $? = 42
            echo '{{}}' > package.json; npm install --no-audit --no-fund is-odd@3.0.1 >/dev/null; node -e 'require("is-odd")'
            sqlite3 data.db 'PRAGMA journal_mode = WAL; CREATE TABLE t (writer, n)' >/dev/null
            for writer in a b; do
                seq -f "INSERT INTO t VALUES ('$writer', %g);" 50 | sqlite3 -bail -cmd '.timeout 60000' data.db &
            done; wait
            git add .; git -c user.name=belay -c user.email=belay@example.com commit -qm second; git gc -q; {digest}"#
        ),
    );
    assert_eq!(world.sh(&format!("cd app; {digest}")).trim(), inside);
    assert_eq!(
        world.sh("cd app; git fsck --strict; git status --porcelain; git log --format=%s"),
        "second\nfirst\n"
    );
    let database = rusqlite::Connection::open(world.project().join("app/data.db")).unwrap();
    let check = "SELECT count(*), (SELECT * FROM pragma_integrity_check) FROM t";
    assert_eq!(
        database.query_row(check, [], |row| <(u32, String)>::try_from(row)).unwrap(),
        (100, "ok".to_owned())
    );
    assert_eq!(
        fields(&world.json("diff web")["packages"], &["name", "location"]),
        ["is-number /work/app/node_modules", "is-odd /work/app/node_modules"]
    );
}

#[test]
fn postgres_makes_its_database_in_a_mount() {
    let world = machine("--mount .:/work");
    world.inside("web", "cd /work; su postgres -c '/usr/lib/postgresql/*/bin/initdb -N db'");
    assert_eq!(world.inside("web", "stat -c %U /work/db /work/db/PG_VERSION"), "postgres\npostgres");
    assert!(world.project().join("db/PG_VERSION").exists());
}

#[test]
fn a_transaction_commits_on_its_own_connection_after_its_table_was_dropped_and_the_machine_rewound() {
    let world = machine("");
    world.inside(
        "web",
        "service postgresql start; cd /tmp; mkfifo to from; su postgres -c 'psql -qc \"CREATE TABLE orders (n int)\"'
        su postgres -c 'psql -At' <>to 1<>from 2>&1 &",
    );
    let session = |sql: &str| world.inside("web", &format!("echo '{sql};' > /tmp/to; head -n 1 /tmp/from"));
    let other =
        |sql: &str| world.try_run(&format!("exec web --user postgres --workdir /tmp -- psql -Atc '{sql}'"));
    assert_eq!([session("BEGIN"), session("INSERT INTO orders VALUES (1), (2)")], ["BEGIN", "INSERT 0 2"]);
    let backend = session("SELECT pg_backend_pid()");
    world.run("checkpoint web");

    other(&format!("SELECT pg_terminate_backend({backend}); DROP TABLE orders")).succeeded("drop");
    assert_eq!(other("SELECT count(*) FROM orders").code, 1);
    world.run("rewind web -y");
    assert_eq!(other("SELECT count(*) FROM orders").stdout, "0\n");
    assert_eq!([session("SELECT pg_backend_pid()"), session("COMMIT")], [&*backend, "COMMIT"]);
    assert_eq!(other("SELECT sum(n) FROM orders").stdout, "3\n");
}

#[test]
fn a_container_that_was_removed_is_running_again_after_a_rewind() {
    let world = machine("");
    world.inside(
        "web",
        r#"mkdir -p box/{image/bin,upper,work,rootfs}; cd box; cp /usr/bin/busybox image/bin/
        mount -t overlay -o lowerdir=image,upperdir=upper,workdir=work none rootfs; runc spec
        sed -i 's/"terminal": true/"terminal": false/; s/"sh"/"busybox", "sleep", "9999"/; s/"readonly": true/"readonly": false/
            s/"resources": {/&"memory": {"limit": 67108864}, "pids": {"limit": 50},/' config.json
        runc run --detach box </dev/null >/dev/null 2>log || { cat log >&2; exit 1; }
        runc exec box busybox sh -c 'echo kept > /note'"#,
    );
    let pid = world.inside("web", "runc state box | grep -e pid -e status");
    world.run("checkpoint web");
    world.run("exec web -- sh -c 'runc delete --force box; umount box/rootfs; rm -rf box'");
    assert_eq!(world.inside("web", "runc list -q"), "");
    assert_eq!(
        fields(&world.json("diff web")["processes"], &["change", "command"]),
        ["exited busybox sleep 9999"]
    );

    world.run("rewind web -y");
    assert_eq!(world.inside("web", "runc state box | grep -e pid -e status"), pid);
    assert_eq!(
        world.inside("web", "runc exec box busybox cat /note /sys/fs/cgroup/memory.max"),
        "kept\n67108864"
    );
}
