//! `belay diff --patch`, against git itself.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use belay_tests::World;
use proptest::prelude::*;

use crate::assert_has;
use crate::inventory::{Times, inventory};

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
fn a_patch_is_what_git_prints_and_with_binary_files_it_applies() {
    let world = World::new();
    world.sh(r"mkdir a; seq 30 > a/numbers; printf 'fn main() {\n' > a.rs; seq -f '    %g' 20 >> a.rs; printf '\0\1\2' | tee logo.png > gone.bin; printf '\0' >> gone.bin
        seq 100 200 > old; seq 300 400 > moved; echo a > mode; printf 'caf\xe9\n' > 'two é'; ln -s a link; echo last > z; : > empty");
    world.init_repository();
    world.sh("cp -a . ../copy");
    world.track();
    world.sh(r"sed -i '5d; 25s/$/x/' a/numbers; sed -i 's/15/fifteen/' a.rs; printf '\0\1\3' > logo.png; rm gone.bin; mv empty a; head -c 999 /dev/urandom > new.bin; printf '\0' >> new.bin
        mv old new; echo more >> new; mv moved a/moved; chmod +x mode; printf 'th\xe9' > 'two é'; ln -sfn z link; echo LAST > z; : > nothing");
    let printed = |flags: &str| world.try_run(&format!("diff app 0 {flags}")).bytes;
    world.write("plain", printed("--patch"));
    world.write("whole", printed("--binary"));
    world.sh("git add -A; git diff --cached | diff - ../plain >&2");
    world.sh("cd ../copy; git apply ../whole; diff -r --no-dereference -x .git . ../project; git apply -R ../whole; git diff --quiet");
    assert_has(&world.run("diff app 0 --patch --relative a"), "diff --git a/numbers b/numbers\n");
}
