//! Random edits, checkpoints, rewinds and redos, against a model that only remembers what it saw.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use belay_tests::World;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::inventory::{Times, inventory};

#[derive(Clone, Debug)]
enum Edit {
    Write { at: u64, bytes: Vec<u8> },
    Directory,
    Remove,
    Symlink(PathBuf),
    HardLink(Index),
    Rename(Index),
    Mode(u32),
    Note(u8),
}

#[derive(Clone, Debug)]
enum Step {
    Edit(PathBuf, Edit),
    Checkpoint,
    Rewind(Index, bool),
    Redo,
}

fn path() -> impl Strategy<Value = PathBuf> {
    let names: Vec<&[u8]> = vec![b"a", b"b", b"a b", b"\xff\n", "日".as_bytes()];
    prop::collection::vec(prop::sample::select(names), 1..4)
        .prop_map(|parts| parts.into_iter().map(OsStr::from_bytes).collect())
}

fn edit() -> impl Strategy<Value = (PathBuf, Edit)> {
    let write =
        (prop::sample::select(vec![0, 0, 0, 3, 2_000_000]), prop::collection::vec(any::<u8>(), 0..20));
    let edit = prop_oneof![
        5 => write.prop_map(|(at, bytes)| Edit::Write { at, bytes }),
        1 => Just(Edit::Directory),
        2 => Just(Edit::Remove),
        1 => path().prop_map(Edit::Symlink),
        3 => any::<Index>().prop_map(Edit::HardLink),
        2 => any::<Index>().prop_map(Edit::Rename),
        1 => prop::sample::select(vec![0o700, 0o755, 0o2770, 0o4711]).prop_map(Edit::Mode),
        1 => any::<u8>().prop_map(Edit::Note),
    ];
    (path(), edit)
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        8 => edit().prop_map(|(path, edit)| Step::Edit(path, edit)),
        2 => Just(Step::Checkpoint),
        2 => any::<(Index, bool)>().prop_map(|(target, exact)| Step::Rewind(target, exact)),
        1 => Just(Step::Redo),
    ]
}

/// An edit that the filesystem refuses is simply no edit.
fn apply(root: &Path, name: &Path, edit: &Edit) -> std::io::Result<()> {
    if name.ancestors().any(|part| root.join(part).is_symlink()) {
        return name.ancestors().try_for_each(|part| {
            if root.join(part).is_symlink() { fs::remove_file(root.join(part)) } else { Ok(()) }
        });
    }
    let path = root.join(name);
    fs::create_dir_all(path.parent().unwrap())?;
    let existing: Vec<PathBuf> =
        inventory(root, Times::Without).into_keys().map(|name| root.join(name)).collect();
    match edit {
        Edit::Write { at, bytes } => {
            File::options().create(true).write(true).truncate(*at == 0).open(path)?.write_all_at(bytes, *at)
        }
        Edit::Directory => fs::create_dir(path),
        Edit::Remove => fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)),
        Edit::Symlink(target) => symlink(target, path),
        Edit::HardLink(source) if source.get(&existing).is_symlink() => Ok(()),
        Edit::HardLink(source) => fs::hard_link(source.get(&existing), path),
        Edit::Rename(source) => fs::rename(source.get(&existing), path),
        Edit::Mode(mode) => fs::set_permissions(path, fs::Permissions::from_mode(*mode)),
        Edit::Note(value) => {
            Ok(rustix::fs::setxattr(path, "user.note", &[*value], rustix::fs::XattrFlags::empty())?)
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded(40))]

    #[test]
    fn every_saved_state_comes_back_exactly(tree in prop::collection::vec(edit(), 0..15), steps in prop::collection::vec(step(), 1..40), is_watched: bool) {
        let world = World::new();
        let root = world.project();
        let look = || [Times::With, Times::Without].map(|times| inventory(&root, times));
        tree.iter().for_each(|(name, edit)| drop(apply(&root, name, edit)));
        world.track();
        is_watched.then(|| world.run("watch --detach"));
        let mut seen = HashMap::from([("app-ckpt-0".to_owned(), look())]);
        let (mut ids, mut redoable) = (vec!["app-ckpt-0".to_owned()], Vec::new());
        let id = |value: &serde_json::Value| value.as_str().unwrap().to_owned();

        for step in steps {
            let live = look();
            let (line, target, exact) = match &step {
                Step::Edit(name, edit) => {
                    drop(apply(&root, name, edit));
                    continue;
                }
                Step::Checkpoint => {
                    ids.push(id(&world.json("checkpoint app")["id"]));
                    seen.insert(ids[ids.len() - 1].clone(), live);
                    continue;
                }
                Step::Rewind(target, exact) => (format!("rewind app --to {}", target.get(&ids)), target.get(&ids).clone(), *exact),
                Step::Redo => match redoable.pop() {
                    Some(target) => ("redo app".to_owned(), target, true),
                    None => {
                        prop_assert_eq!(world.try_run("redo app -y").code, 1);
                        continue;
                    }
                },
            };
            let moved = world.json(&format!("{line} -y {}", if exact { "--exact-times" } else { "" }));
            prop_assert_eq!(id(&moved["to"]), target.clone());
            let mut warnings = moved["warnings"].as_array().unwrap().iter().filter_map(|text| text.as_str());
            prop_assert_eq!(warnings.find(|text| !text.starts_with("this also undid outside edits")), None);
            prop_assert_eq!(&look()[usize::from(!exact)], &seen[&target][usize::from(!exact)]);
            redoable.extend(matches!(step, Step::Rewind(..)).then(|| id(&moved["saved"])));
            ids.push(id(&moved["saved"]));
            prop_assert_eq!(&*seen.entry(id(&moved["saved"])).or_insert(live.clone()), &live);
        }
    }
}
