//! Diff drivers, and the one for PostgreSQL.

use belay_tests::World;
use serde_json::{Value, json};

use crate::assert_has;

const SCHEMA: &str =
    "CREATE TABLE stock (id int PRIMARY KEY, name text); INSERT INTO stock VALUES (1, 'rope'), (2, 'chalk')";
const MIGRATION: &str = "UPDATE stock SET name = 'sling' WHERE id = 1; CREATE INDEX names ON stock (name)";

fn assert_migration(converted: &Value) {
    assert_eq!(converted["removed"], json!([r#"stock {"id":1,"name":"rope"}"#]), "{converted}");
    assert_eq!(
        converted["added"],
        json!(["CREATE INDEX names ON public.stock USING btree (name);", r#"stock {"id":1,"name":"sling"}"#])
    );
}

#[test]
fn a_driver_reads_a_copy_and_can_neither_change_the_host_nor_run_the_sandboxs_files() {
    let world = World::new();
    world.sh("echo old | gzip > a.gz; echo 'echo mine' > tool; echo 1 > b.bad");
    world.track();
    world.run("exec -- sh -c 'echo new | gzip > a.gz; echo 2 > b.bad'");
    let outside = world.path("escaped").display().to_string();
    let command = format!("zcat \"$1\"; rm \"$1\"; sh tool; touch {outside}; true");
    world.configure(&format!("[diff.gzip]\npaths = ['*.gz']\ncommand = '{command}'\n[diff.broken]\npaths = '*.bad'\ncommand = 'cat none'"));
    let converted = world.json("diff --step 1 --stat -- a.gz")["converted"].clone();
    assert_eq!(
        converted,
        json!([{"path": "a.gz", "driver": "gzip", "removed": ["old"], "added": ["new"], "error": null}])
    );
    assert!(!world.run("diff --step 1 --side-by-side -- a.gz").contains("mine"));
    assert_eq!(world.sh("zcat a.gz; test ! -e ../escaped"), "new\n");
    assert_has(
        &world.run("diff --step 1 --stat"),
        "the diff driver broken failed on b.bad at app-ckpt-0: exit code 1. cat: none",
    );
    assert_has(&world.run("diff --step 1 --patch"), "Binary files a/a.gz and b/a.gz differ");
}

#[test]
fn a_migration_of_a_running_postgres_in_a_folder_shows_as_schema_and_rows() {
    let world = World::new().unprivileged();
    let control = "$(ls -d /usr/lib/postgresql/*/bin | tail -n 1)/pg_ctl -s -D data";
    world.sh(&format!(
        "{control} init -o '-N -U shop -A trust'; {control} start -l ../log -o \"-h '' -k $HOME\""
    ));
    let sql = |text: &str| format!("psql -Xqt -h $HOME -U shop postgres -c \"{text}\"");
    world.sh(&sql(SCHEMA));
    world.track();
    world.run(&format!("exec -- {}", sql(MIGRATION)));
    let (listed, shown) = (world.run("diff --step 1"), world.try_run("diff --step 1 --stat --json"));
    world.run("exec -- sh -c 'echo host all all 0.0.0.0/0 trust >> data/pg_hba.conf'");
    let still_serves = world.sh(&format!("{}; {control} stop", sql("SELECT count(*) FROM stock")));
    assert_eq!(still_serves.trim(), "2");
    assert_eq!(
        world.json("diff --step 2 --stat")["converted"][0]["added"],
        json!(["pg_hba.conf: host all all 0.0.0.0/0 trust"])
    );
    assert_has(&world.run("diff --step 2 -- data/pg_hba.conf"), "M data/pg_hba.conf\n");
    assert_has(&listed, "\n  M data/  --side-by-side shows it through the postgres driver\n");
    assert_migration(&serde_json::from_str::<Value>(&shown.succeeded("diff")).unwrap()["converted"][0]);
}

#[test]
fn a_migration_in_a_machine_shows_as_schema_and_rows() {
    let world = World::with_tools();
    world.run("sandbox create db");
    let sql = |text: &str| format!("runuser -u postgres -- psql -Xq -c \"{text}\"");
    world.inside("db", &format!("service postgresql start; {}", sql(SCHEMA)));
    world.run(&format!("exec db -- {}", sql(MIGRATION)));
    assert_migration(&world.json("diff db --step 2 --stat")["converted"][0]);
}
