//! SQLite databases, mostly with an application that has them open.

use belay_tests::{Application, Background, World, started};

use super::{assert_conflict, step_with, undo_step};
use crate::{assert_has, numbers};

const SHOP: &str = "CREATE TABLE users (id INTEGER PRIMARY KEY, name TEXT UNIQUE)
    ;; CREATE TABLE orders (id INTEGER PRIMARY KEY AUTOINCREMENT, user REFERENCES users ON DELETE CASCADE, item)
    ;; CREATE INDEX by_item ON orders (item)
    ;; INSERT INTO users VALUES (1, 'ann'), (2, 'bo');; INSERT INTO orders (user, item) VALUES (1, 'a'), (2, 'b')";
const ORDER: &str = "INSERT INTO orders (user, item) VALUES (1, 'later')";
const MODES: [&str; 4] = ["wal", "delete", "truncate", "persist"];

fn shop(mode: &str, more: &str) -> (World, Application) {
    let world = World::new();
    let mut application = Application::start(&world, "app.db");
    application.sql(&format!("PRAGMA journal_mode = {mode};; {SHOP};; {more}"));
    world.track();
    (world, application)
}

fn step(world: &World, sql: &str) {
    world.conversation("one").run(&format!("sqlite3 app.db \"{sql}\""));
}

/// The schema and all rows, in no particular order. The database must be sound.
fn dump(world: &World) -> String {
    assert_eq!(world.sh("sqlite3 app.db 'PRAGMA integrity_check'"), "ok\n");
    world.sh("sqlite3 app.db .dump 'PRAGMA user_version' | sort")
}

#[test]
fn deleted_rows_come_back_beside_later_ones_while_the_application_stays_up() {
    for mode in MODES {
        let (world, mut application) = shop(mode, "");
        step(&world, "DELETE FROM orders");
        application.sql(ORDER);
        assert_has(&world.run("undo --dry-run"), "app.db: restores 2 rows in orders");
        world.run("undo -y");
        application.sql(ORDER);
        assert_eq!(
            application.sql("SELECT id, item FROM orders ORDER BY id"),
            "1|a 2|b 3|later 4|later",
            "{mode}"
        );
        world.run("redo -y");
        assert_eq!(application.sql("SELECT id FROM orders ORDER BY id"), "3 4", "{mode}");
        application.stop();
        dump(&world);
    }
}

#[test]
fn a_row_that_the_application_adds_during_an_update_or_a_delete_stays() {
    for sql in ["UPDATE orders SET item = 'x'", "DELETE FROM orders", "UPDATE users SET id = 5 WHERE id = 2"]
    {
        let (world, mut application) = shop("wal", "");
        let agent = world.conversation("one");
        let call = agent.begin(&format!("sqlite3 app.db \"{sql}\"")).perform();
        application.sql(ORDER);
        call.end();
        world.run("undo -y");
        assert_eq!(
            ["SELECT item FROM orders ORDER BY id", "SELECT id FROM users ORDER BY id"]
                .map(|sql| application.sql(sql)),
            ["a b later", "1 2"],
            "{sql}"
        );
    }
}

#[test]
fn closing_or_compacting_a_database_is_no_later_change() {
    for later in ["", "VACUUM", "PRAGMA wal_checkpoint(truncate)", "PRAGMA journal_mode = delete", "ANALYZE"]
    {
        let (world, mut application) = shop("wal", "");
        step(&world, "DROP TABLE orders");
        application.sql(later);
        application.stop();
        world.run("undo -y");
        assert_has(&dump(&world), "INSERT INTO orders VALUES(2,2,'b')");
    }
}

#[test]
fn each_kind_of_change_to_rows_and_schema_goes_back_exactly() {
    let more = "CREATE TABLE tags (a, b, c, PRIMARY KEY (a, b)) WITHOUT ROWID;; INSERT INTO tags VALUES (1, 2, x'00ff')
        ;; CREATE TABLE \"odd name\" (n, twice AS (2 * n) STORED);; INSERT INTO \"odd name\" VALUES (1), (1), (1.0)
        ;; CREATE VIEW names AS SELECT name FROM users;; CREATE TABLE other (n)
        ;; CREATE VIRTUAL TABLE search USING fts5 (text);; INSERT INTO search VALUES ('red fox')";
    for sql in [
        "UPDATE users SET name = 'x' || name; INSERT INTO users VALUES (3, 'ann')",
        "PRAGMA foreign_keys = ON; DELETE FROM users",
        "UPDATE tags SET b = 3, c = NULL",
        "DELETE FROM [odd name] WHERE rowid > 1",
        "DROP TABLE orders; DROP VIEW names; PRAGMA user_version = 7",
        "ALTER TABLE orders DROP COLUMN user; ALTER TABLE users ADD age DEFAULT 3",
        "ALTER TABLE users RENAME TO people",
        "DROP INDEX by_item; CREATE UNIQUE INDEX by_user ON orders (user); CREATE TABLE new (n)",
        "DELETE FROM search",
        "DROP TABLE search",
    ] {
        let (world, mut application) = shop("wal", more);
        let before = dump(&world);
        step(&world, sql);
        application.sql("INSERT INTO other VALUES (1)");
        world.run("undo -y");
        assert_eq!(application.sql("DELETE FROM other RETURNING n"), "1", "{sql}");
        assert_eq!(application.sql("SELECT * FROM search ('fox')"), "red fox", "{sql}");
        assert_eq!(dump(&world), before, "{sql}");
    }
}

#[test]
fn rows_go_back_without_firing_triggers() {
    let audit = "CREATE TABLE audit (what);; CREATE TRIGGER added AFTER INSERT ON orders BEGIN INSERT INTO audit VALUES (new.item); END";
    let (world, mut application) = shop("wal", audit);
    step(&world, "DELETE FROM orders");
    application.sql(ORDER);
    world.run("undo -y");
    assert_eq!(application.sql(&format!("{ORDER};; SELECT * FROM audit")), "later later");
}

#[test]
fn a_row_or_a_schema_that_changed_again_is_a_conflict() {
    for (sql, later, why) in [
        (
            "UPDATE users SET name = 'bad' WHERE id = 1",
            "UPDATE users SET name = 'mine' WHERE id = 1",
            "1 row of users changed again",
        ),
        (
            "DELETE FROM users WHERE id = 2",
            "INSERT INTO users VALUES (2, 'cy')",
            "1 row of users changed again",
        ),
        ("DELETE FROM users WHERE id = 2", "INSERT INTO users VALUES (9, 'bo')", "the same unique values"),
        (
            "INSERT INTO users VALUES (3, 'cy')",
            "INSERT INTO orders (user) VALUES (3)",
            "later rows refer to rows that would go",
        ),
        ("DELETE FROM users", "ALTER TABLE users ADD age", "the schema of users has changed since"),
        ("CREATE TABLE new (n)", "INSERT INTO new VALUES (1)", "rows were written to new since"),
        (
            "CREATE TABLE new (n)",
            "CREATE TRIGGER note AFTER INSERT ON users BEGIN INSERT INTO new VALUES (1); END",
            "trigger note needs a table",
        ),
        (
            "ALTER TABLE users ADD age",
            "CREATE VIEW ages AS SELECT age FROM users",
            "view ages needs a table or a column",
        ),
    ] {
        let (world, mut application) = shop("delete", "");
        step(&world, sql);
        application.sql(later);
        let before = dump(&world);
        assert_conflict(&world, sql, why);
        undo_step(&world, sql, "--overwrite");
        assert_eq!(application.sql("SELECT * FROM users"), "1|ann 2|bo", "{sql}");
        assert_eq!(application.sql("PRAGMA foreign_key_check"), "", "{sql}");
        world.run("redo -y");
        assert_eq!(dump(&world), before, "{sql}");
    }
}

#[test]
fn overwriting_a_schema_keeps_the_later_rows_that_fit() {
    for later in ["UPDATE users SET age = 1 WHERE id = 3", "ALTER TABLE users ADD town"] {
        let (world, mut application) = shop("wal", "");
        step(&world, "ALTER TABLE users ADD age; UPDATE users SET name = 'bad' WHERE id = 1");
        application.sql(&format!("INSERT INTO users (name) VALUES ('cy'), ('di');; {later}"));
        assert_conflict(&world, "ALTER", "users");
        undo_step(&world, "ALTER", "--overwrite");
        assert_eq!(application.sql("SELECT * FROM users"), "1|ann 2|bo 3|cy 4|di", "{later}");
    }
}

#[test]
fn what_cannot_go_back_even_by_overwriting_is_named() {
    for (sql, later, why) in [
        ("DROP INDEX one_each", "INSERT INTO orders (user, item) VALUES (2, 'a')", "one_each does not fit"),
        (
            "DELETE FROM orders WHERE user = 2",
            "DELETE FROM users WHERE id = 2",
            "1 row of orders would refer",
        ),
    ] {
        let (world, mut application) = shop("wal", "CREATE UNIQUE INDEX one_each ON orders (item)");
        step(&world, sql);
        application.sql(later);
        assert_conflict(&world, sql, "app.db");
        let outcome = world.try_run("undo -y --overwrite");
        assert_eq!(outcome.code, 3, "{outcome:?}");
        assert_has(&outcome.stderr, why);
        assert_eq!(application.sql("PRAGMA foreign_key_check"), "");
    }
}

#[test]
fn a_step_that_is_undone_is_not_undone_again() {
    let (world, mut application) = shop("wal", "");
    step(&world, "UPDATE users SET name = 'x' WHERE id = 1");
    application.sql(ORDER);
    world.run("undo -y");
    application.sql("UPDATE users SET name = 'x' WHERE id = 1");
    assert_has(&world.try_run("undo --step 1 -y --overwrite").stderr, "undone already");
    assert_eq!(application.sql("SELECT name FROM users ORDER BY id"), "x bo");
}

#[test]
fn a_deleted_database_comes_back_only_once_its_application_has_stopped() {
    for mode in ["wal", "delete"] {
        let (world, application) = shop(mode, "");
        world.conversation("one").run("rm app.db*");
        assert_has(&world.try_run("undo -y").stderr, "is still using the deleted database app.db");
        application.stop();
        world.run("undo -y");
        assert_has(&dump(&world), "INSERT INTO orders VALUES(2,2,'b')");
    }
}

#[test]
fn rows_that_the_application_may_have_written_during_a_step_are_called_that() {
    let (world, mut application) = shop("wal", "");
    let agent = world.conversation("one");
    let call = agent.begin("npm run lint");
    application.sql(ORDER);
    call.end();
    assert_has(&world.run("undo --dry-run"), "may have written some of these rows");
    assert_has(&world.try_run("undo -y --keep app.db").stdout, "changed no file");
    assert_eq!(world.json("step ls")[0]["undone"], false);
}

#[test]
fn a_database_that_a_step_deleted_or_wrecked_comes_back_whole() {
    for line in ["rm app.db*", "echo junk > app.db", "truncate -s 5000 app.db", "rm app.db-wal"] {
        let (world, application) = shop("wal", "PRAGMA wal_checkpoint;; DELETE FROM orders WHERE id = 1");
        // Killed, so that its last commit is only in the WAL.
        drop(application);
        world.conversation("one").run(line);
        world.run("undo -y");
        assert_eq!(
            world.sh("sqlite3 app.db 'PRAGMA integrity_check; SELECT item FROM orders'"),
            "ok\nb\n",
            "{line}"
        );
    }
}

#[test]
fn a_restore_and_a_rewind_write_through_sqlite_too() {
    for line in ["restore app.db --from 0 -y", "rewind --to 0 -y"] {
        let (world, mut application) = shop("wal", "");
        let before = dump(&world);
        step(&world, "DELETE FROM users; DROP TABLE orders");
        world.run(line);
        assert_eq!(application.sql("SELECT count(*) FROM orders JOIN users ON user = users.id"), "2");
        assert_eq!(dump(&world), before, "{line}");
    }
}

#[test]
fn a_database_that_is_in_use_is_not_removed() {
    let world = World::new();
    world.track();
    step(&world, "CREATE TABLE t (n)");
    let mut application = Application::start(&world, "app.db");
    application.sql("SELECT * FROM t");
    let line = format!("undo --step {} -y", step_with(&world, "CREATE"));
    assert_has(&world.try_run(&line).stderr, "is using the database app.db");
    application.stop();
    world.run(&line);
    assert_eq!(world.sh("ls"), "");
}

/// Each transaction moves money between accounts that lie in many pages, so any mix of two states has another sum.
#[test]
fn every_checkpoint_of_a_database_that_is_being_written_is_a_state_that_it_had() {
    let writer = r#"
import random, sqlite3, sys, time
db = sqlite3.connect("app.db", isolation_level=None, timeout=60)
db.executescript(f"""PRAGMA journal_mode = {sys.argv[1]}; PRAGMA synchronous = off; PRAGMA wal_autocheckpoint = 50;
    CREATE TABLE accounts (money, padding); CREATE INDEX by_money ON accounts (money);
    INSERT INTO accounts WITH n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n LIMIT 4000) SELECT 0, randomblob(900) FROM n""")
print("ready", flush=True)
while True:
    db.execute("BEGIN IMMEDIATE")
    for amount in [1, -1] * 5:
        db.execute("UPDATE accounts SET money = money + ? WHERE rowid = ?", (amount, random.randint(1, 4000)))
    db.execute("COMMIT")
    time.sleep(0.001)
"#;
    for mode in ["wal", "delete"] {
        let world = World::new();
        let writer = Background(started(world.command("python3").args(["-c", writer, mode])));
        world.track();
        (0..crate::rounds(8)).for_each(|_| drop(world.run("checkpoint")));
        drop(writer);
        for number in numbers(&world, "app") {
            let check = format!(
                "$BELAY cp app:. ../copy --at {number} >&2
                sqlite3 ../copy/app.db 'PRAGMA integrity_check; SELECT sum(money) FROM accounts'; rm -r ../copy"
            );
            assert_eq!(world.sh(&check), "ok\n0\n", "{mode}, checkpoint {number}");
        }
    }
}
