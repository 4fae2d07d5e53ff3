//! What `belay check` finds.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use super::memory::Scene;
use crate::integrity::{ProblemKind, audit};

/// Takes three steps, and returns the pack that the second one wrote.
fn middle_pack(scene: &Scene) -> PathBuf {
    let packs = || {
        let entries = fs::read_dir(scene.sandbox.engine.host.store.join("packs")).unwrap();
        BTreeSet::from_iter(entries.map(|entry| entry.unwrap().path()))
    };
    scene.steps(&["a"]);
    let before = packs();
    scene.steps(&["b"]);
    let pack = packs().difference(&before).next().unwrap().clone();
    scene.run("echo new > b", || scene.write("b", "new"));
    pack
}

/// The kinds of problem, and the numbers of the checkpoints that they affect.
fn findings(scene: &Scene) -> (Vec<ProblemKind>, Vec<u64>) {
    let audit = audit(&scene.next_command()).unwrap();
    assert_eq!(audit.ok, audit.problems.is_empty());
    (
        audit.problems.iter().map(|problem| problem.kind).collect(),
        audit.affected.iter().map(|id| id.number().0).collect(),
    )
}

#[test]
fn a_lost_pack_affects_only_the_checkpoints_that_use_it() {
    let scene = Scene::new();
    let pack = middle_pack(&scene);
    assert_eq!(findings(&scene), (vec![], vec![]));
    fs::remove_file(pack).unwrap();
    assert_eq!(findings(&scene), (vec![ProblemKind::MissingPack], vec![2]));
}

#[test]
fn a_changed_byte_is_found() {
    let scene = Scene::new();
    let pack = middle_pack(&scene);
    let mut bytes = fs::read(&pack).unwrap();
    bytes[20] ^= 1;
    fs::remove_file(&pack).unwrap();
    fs::write(&pack, bytes).unwrap();
    assert_eq!(findings(&scene), (vec![ProblemKind::AlteredPack], vec![2]));
}
