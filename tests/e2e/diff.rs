//! `belay diff`, but for patches.

use belay_tests::{Outcome, World};

use crate::{assert_has, assert_refused, fields};

#[test]
fn what_lines_do_not_show_is_named() {
    let world = World::new();
    world.sh(r"printf 'a\nb\n' | tee endings newline > mode; printf 'caf\xe9 au lait\n' | tee latin > recoded; printf '\0\1' > binary; ln -s one link
               printf '\xff\xfeo\0l\0d\0\n\0' > wide");
    world.track();
    world.sh(r"printf 'a\r\nb\r\n' > endings; printf 'a\nb' > newline; chmod 600 mode; printf 'th\xe9 au lait\n' > latin; echo café au lait > recoded
               printf '\0\1\2' > binary; ln -sf two link; printf '\xff\xfen\0e\0w\0\n\0' > wide");
    let shown = world.run("diff app --side-by-side");
    for expected in [
        "line endings: LF → CRLF",
        "final newline: removed",
        "mode: 0644 → 0600",
        "binary: 2 B → 3 B",
        "link target: one → two",
        r"caf\xE9 au lait",
    ] {
        assert_has(&shown, expected);
    }
    let shown = world.run("diff app --side-by-side --encoding latin1");
    for [old, new] in [["− old", "+ new"], ["− café au lait", "+ thé au lait"]] {
        assert!(shown.lines().any(|line| line.contains(old) && line.contains(new)), "{shown}");
    }
    assert_has(&world.run("diff app --stat"), "3 lines added, 3 removed");
}

#[test]
fn renames_are_found_with_and_without_edits() {
    let world = World::new();
    world.sh("mkdir old; seq 100 200 > old/same; seq 300 400 > edited; seq 500 600 > gone");
    world.track();
    world.sh("mv old new; mv edited renamed; echo more >> renamed; rm gone; seq 700 800 > other");
    let expected = [
        "removed gone null",
        "added new null",
        "renamed new/same old/same",
        "removed old null",
        "added other null",
        "renamed renamed edited",
    ];
    assert_eq!(fields(&world.json("diff app")["files"], &["change", "path", "old_path"]), expected);
}

#[test]
fn noise_is_folded_under_a_count_and_never_dropped() {
    let world = World::new();
    world.sh("git init -q");
    world.track();
    world.sh(
        "mkdir __pycache__; touch __pycache__/a.pyc real; git add real; echo evil > .git/hooks/pre-commit",
    );
    let brief = world.run("diff app");
    assert_has(&brief, "A .git/hooks/pre-commit\n  A real\n  folded: 3 in .git, 2 in caches");
    assert_has(&world.run("diff app --all"), "A __pycache__/a.pyc");
    assert_eq!(world.json("diff app")["files"].as_array().unwrap().len(), 7);
    assert_eq!(fields(&world.json("diff app -- real")["files"], &["path"]), ["real"]);
}

#[test]
fn a_database_shows_its_schema_and_rows_also_from_its_write_ahead_log() {
    let world = World::new();
    let database = rusqlite::Connection::open(world.project().join("shop.db")).unwrap();
    let setup = r#"PRAGMA journal_mode = WAL; CREATE TABLE users (id INTEGER PRIMARY KEY, name TEXT COLLATE NOCASE); CREATE TABLE "odd ""name" (a);
                   CREATE TABLE pairs (k TEXT PRIMARY KEY, v) WITHOUT ROWID; INSERT INTO pairs VALUES ('k', x'00ff');
                   INSERT INTO users VALUES (1, 'root'), (2, 'daemon'), (3, 'guest'); INSERT INTO "odd ""name" VALUES (1.5); PRAGMA wal_checkpoint(TRUNCATE);"#;
    database.execute_batch(setup).unwrap();
    world.track();
    let changes = r#"UPDATE users SET name = 'ROOT' WHERE id = 1; DELETE FROM users WHERE id = 2; INSERT INTO users VALUES (4, 'www');
                     ALTER TABLE users ADD email; DROP TABLE "odd ""name"; UPDATE pairs SET v = NULL; PRAGMA user_version = 3;"#;
    database.execute_batch(changes).unwrap();
    assert!(!fields(&world.json("diff app")["files"], &["path"]).contains(&"shop.db".to_owned()));

    let shown = world.run("diff app --side-by-side");
    for expected in [
        "table users  +1 ~1 −1 rows",
        "− 1  │ 'root'",
        "+ 1  │ 'ROOT'",
        "+ 4  │ 'www'    │ NULL",
        "− CREATE TABLE \"odd",
        "email)",
        "user_version: 0 → 3",
        "− 1.5",
        "x'00ff'",
    ] {
        assert_has(&shown, expected);
    }
}

#[test]
fn a_path_unfolds_only_what_it_names_and_paths_can_start_at_a_directory() {
    let world = World::new();
    world.sh("git init -q web; touch other");
    world.track();
    world.sh("cd web; mkdir __pycache__; touch __pycache__/a.pyc real; git add real; rm ../other");
    assert_has(&world.run("diff app -- web"), "\n  A web/real\n  folded: 3 in .git, 2 in caches");
    assert_has(&world.run("diff app -- web/__pycache__"), "A web/__pycache__/a.pyc");
    assert_has(&world.run("diff app -- web/.git"), "A web/.git/index");
    assert_has(&world.run("diff app --relative web"), "\n  A real\n  folded:");
    assert_refused(&world, "diff app --relative absent", "a directory on neither side");
}

#[test]
fn a_table_that_cannot_be_compared_hides_no_other_and_a_full_text_index_is_one_table() {
    let world = World::new();
    let run = |sql: &str| {
        let script = "import sqlite3, sys; db = sqlite3.connect('shop.db'); db.create_collation('own', lambda a, b: 0); db.executescript(sys.argv[1])";
        Outcome::of(world.command("python3").args(["-c", script, sql])).succeeded(sql)
    };
    let setup = "CREATE TABLE a (name TEXT PRIMARY KEY COLLATE own) WITHOUT ROWID; CREATE TABLE users (name);
        CREATE VIRTUAL TABLE notes USING fts5(title)";
    run(setup);
    world.track();
    let changes =
        "INSERT INTO a VALUES ('x'); INSERT INTO users VALUES ('root'); INSERT INTO notes VALUES ('hello')";
    run(changes);
    let shown = world.run("diff app --side-by-side");
    for expected in ["a is not compared", "table users  +1", "table notes  +1", "title"] {
        assert_has(&shown, expected);
    }
    assert!(!shown.contains("notes_"), "{shown}");
}
