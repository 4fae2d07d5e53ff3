//! Undo in a machine with a mount, in which the host works too.

use belay_tests::World;

use super::{assert_conflict, contents, step_with, undo_step};
use crate::{assert_has, fields};

#[test]
fn the_hosts_edits_stay_and_files_only_leaves_the_machine_running() {
    let world = World::with_image();
    world.sh("seq 5 > a; echo 1 > mine");
    world.run("sandbox create web --mount .:/work");
    let memory = || world.inside("web", "cat /dev/shm/note 2>/dev/null || true");

    let line = "echo 1 > /dev/shm/note; sed -i s/1/bad/ /work/a; touch /work/begun; until [ -e /work/host ]; do sleep 0.1; done";
    let mut step = world.belay(["exec", "web", "--", "sh", "-c", line]).spawn().unwrap();
    world.sh("until [ -e begun ]; do sleep 0.05; done; echo 2 > mine; echo 2 > host");
    assert!(step.wait().unwrap().success());
    world.sh("sed -i s/5/later/ a");
    let shown = world.json(&format!("step show {}", step_with(&world, "begun")));
    let paths = fields(&shown["files"], &["path"]);
    assert_eq!(
        Vec::from_iter(paths.iter().filter(|path| path.starts_with("/work"))),
        ["/work/a", "/work/begun"]
    );
    undo_step(&world, "begun", "");
    let spared = "a:1 a:2 a:3 a:4 a:later host:2 mine:2";
    assert_eq!([contents(&world), world.sh("ls | xargs"), memory()], [spared, "a host mine\n", ""]);
    assert_eq!(world.inside("web", "cat /work/mine /work/a | xargs"), "2 1 2 3 4 later");

    world.run("exec web -- sh -c 'echo first > /dev/shm/note; sed -i s/2/bad/ /work/a'");
    world.run("exec web -- sh -c 'echo second > /dev/shm/note; sed -i s/4/good/ /work/a'");
    assert_conflict(&world, "first", "--files-only");
    assert_has(&undo_step(&world, "first", "--files-only"), "merged with later edits");
    assert_eq!([world.inside("web", "xargs < /work/a"), memory()], ["1 2 3 good later", "second"]);
}
