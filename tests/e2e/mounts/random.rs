//! Random file operations on a mount, beside the same on a plain directory.

use std::fs;

use belay_tests::{Outcome, eventually};

use super::mounted;

#[test]
fn random_operations_give_the_same_results_in_a_mount_as_on_the_disk_while_checkpoints_are_taken() {
    let world = mounted("");
    let script = include_str!("../scripts/operations.py");
    let run = |directory: &str| {
        let each = format!(
            "for seed in 1 2 3; do mkdir -p {directory}/$seed; python3 -c \"$0\" {directory}/$seed $seed 900; done"
        );
        let output = fs::File::create(world.path("tmp").join(&directory[1..])).unwrap();
        world
            .belay(["exec", "web", "--no-checkpoint", "--", "sh", "-ec", &each, script])
            .stdout(output)
            .spawn()
            .unwrap()
    };
    assert!(run("/plain").wait().unwrap().success());
    let mut in_mount = run("/work");
    let status = eventually(
        || "the operations to end".to_owned(),
        || {
            assert_eq!(world.json("checkpoint web")["forced"], false);
            std::thread::sleep(std::time::Duration::from_millis(300));
            in_mount.try_wait().unwrap()
        },
    );
    assert!(status.success());
    let [plain, shared] =
        ["plain", "work"].map(|name| fs::read_to_string(world.path("tmp").join(name)).unwrap());
    assert!(plain.lines().count() > 2700 && plain.contains("map None") && plain.contains("exchange None"));
    let difference = plain.lines().zip(shared.lines()).enumerate().find(|(_, (a, b))| a != b);
    assert_eq!((difference, plain.len()), (None, shared.len()));
}

#[test]
fn guest_and_host_see_the_same_files_through_random_edits_checkpoints_and_rewinds() {
    let world = mounted("mkdir ../tmp/plain");
    let script = include_str!("../scripts/both_sides.py");
    let python = |words: &str| format!("python3 -c \"$0\" {words}");
    let on_host =
        |words: &str| Outcome::of(world.command("sh").args(["-ec", &python(words), script])).succeeded(words);
    let in_guest = |words: &str| {
        let mut exec =
            world.belay(["exec", "web", "--no-checkpoint", "--", "sh", "-ec", &python(words), script]);
        Outcome::of(&mut exec).succeeded(words)
    };
    let mut saved = Vec::new();
    for seed in 1..=crate::rounds(16) {
        // Both print what each operation returned, and then all that can be seen of the directory.
        let expected = on_host(&format!("../tmp/plain {seed} 25"));
        let seen = if seed % 3 == 0 {
            on_host(&format!(". {seed} 25"))
        } else {
            in_guest(&format!("/work {seed} 25"))
        };
        assert_eq!(seen, expected, "seed {seed}");
        match seed * 7 % 5 {
            0 | 1 => {
                saved.push(world.json("checkpoint web")["id"].clone());
                world.sh(&format!("cp -a ../tmp/plain ../tmp/saved-{}", saved[saved.len() - 1]));
            }
            2 if !saved.is_empty() => {
                let number = &saved[seed % saved.len()];
                world.run(&format!("rewind web --to {number} -y"));
                world.sh(&format!("rm -rf ../tmp/plain; cp -a ../tmp/saved-{number} ../tmp/plain"));
            }
            _ => {}
        }
        let expected = on_host("../tmp/plain 0 0");
        assert_eq!([in_guest("/work 0 0"), on_host(". 0 0")], [expected.clone(), expected], "seed {seed}");
    }
}
