//! `belay diff` in its four forms.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use belay_tests::World;
use proptest::prelude::*;

use crate::inventory::{Times, inventory};
use crate::{assert_has, fields};

type TextTree = BTreeMap<Vec<&'static str>, (String, bool)>;

fn text_tree() -> impl Strategy<Value = TextTree> {
    let path = prop::collection::vec(prop::sample::select(vec!["a", "b c", "é\"", "t\tab"]), 1..3);
    let line = prop::sample::select(vec![
        "one\n",
        "two\n",
        "three\r\n",
        "\n",
        "-- four\n",
        "five\rsix\n",
        "seven",
        "8 8\n",
        "nine\n",
    ]);
    let text = prop::collection::vec(line, 0..25).prop_map(|lines| lines.concat());
    prop::collection::btree_map(path, (text, any::<bool>()), 0..7)
}

/// A path that an earlier one is in the way of is left out.
fn write(root: &Path, tree: &TextTree) {
    fs::read_dir(root).unwrap().flatten().for_each(|entry| {
        fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path())).unwrap()
    });
    for (parts, (text, is_program)) in tree {
        let path = root.join(parts.join("/"));
        if fs::create_dir_all(path.parent().unwrap()).is_ok() {
            fs::write(&path, text).unwrap();
            fs::set_permissions(path, fs::Permissions::from_mode(if *is_program { 0o755 } else { 0o644 }))
                .unwrap();
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded(120))]

    #[test]
    fn git_apply_turns_the_first_tree_into_the_second(first in text_tree(), mut second in text_tree(), moved in 0..3_usize) {
        // Some files keep their text under another name.
        for (file, old) in second.values_mut().zip(first.values()).take(moved) {
            file.0.clone_from(&old.0);
        }
        let world = World::new();
        write(&world.project(), &first);
        world.track();
        write(&world.project(), &second);
        let expected = inventory(&world.project(), Times::Without);
        fs::write(world.path("patch"), world.try_run("diff app --patch").bytes).unwrap();
        write(&world.project(), &first);
        world.sh("git apply --allow-empty --whitespace=nowarn ../patch || { cat ../patch; false; }");
        prop_assert_eq!(inventory(&world.project(), Times::Without), expected);
    }
}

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
        "encoding: Latin-1 → UTF-8",
    ] {
        assert_has(&shown, expected);
    }
    for [old, new] in [["− old", "+ new"], ["− café au lait", "+ thé au lait"]] {
        assert!(shown.lines().any(|line| line.contains(old) && line.contains(new)), "{shown}");
    }
    assert_has(&world.run("diff app --stat"), "2 lines added, 2 removed");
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
                     ALTER TABLE users ADD email; DROP TABLE "odd ""name"; UPDATE pairs SET v = NULL;"#;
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
        "− 1.5",
        "x'00ff'",
    ] {
        assert_has(&shown, expected);
    }
}
