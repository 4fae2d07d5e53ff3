//! A guest that misbehaves. Its supervisor stays up, and a rewind brings it back.

use std::fs;

use belay_tests::{World, eventually};

use crate::assert_refused;
use crate::machine::{host_processes, machine};

/// Far below what the flood sends or the disk holds, were either to be kept.
const MAX_GROWTH_KIB: u64 = 96 << 10;

fn resident_kib(pid: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.split("RssAnon:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
}

fn sabotage(world: &World, how: &str) {
    world.run(&format!(
        "exec web --no-checkpoint --detach -- sh -c 'sleep 0.3; exec python3 /root/saboteur.py {how}'"
    ));
    let is_forced = || Some(()).filter(|()| world.json("checkpoint web")["forced"] == true);
    eventually(|| format!("the agent to {how}"), is_forced);
}

#[test]
fn a_rewind_undoes_a_hang_a_dead_agent_a_flood_a_full_disk_and_a_corrupt_filesystem() {
    let world = machine();
    world.write("saboteur.py", include_str!("scripts/saboteur.py"));
    world.run("cp ../saboteur.py web:/root/saboteur.py");
    world.inside("web", "echo well | tee /root/note > /dev/shm/note");
    world.run("checkpoint web --label well");
    let supervisor = host_processes(&world).0;
    let before = resident_kib(supervisor);
    let recover = |what: &str| {
        assert!(resident_kib(supervisor) < before + MAX_GROWTH_KIB, "{what}");
        world.run("rewind web --to well -y");
        assert_eq!(world.inside("web", "cat /root/note /dev/shm/note"), "well\nwell", "{what}");
        assert_eq!(host_processes(&world).0, supervisor, "{what}");
    };

    for how in ["hang", "kill"] {
        sabotage(&world, how);
        recover(how);
    }

    sabotage(&world, "impersonate");
    world.run("checkpoint label web @ later");
    recover("a later agent");
    assert_refused(&world, "rewind web --to later -y", "its agent speaks protocol 100");
    assert_eq!(world.inside("web", "cat /dev/shm/note"), "well");

    world.inside("web", "python3 /root/saboteur.py flood");
    let refused =
        world.json("log web").as_array().unwrap().iter().filter(|entry| entry["kind"] == "network").count();
    assert!((1..1600).contains(&refused), "{refused}");
    recover("a flood");

    world.inside(
        "web",
        "! fallocate -l 1T /root/all; ! cat /dev/zero > /root/rest; ! echo more >> /root/rest",
    );
    recover("a full disk");

    world.inside("web", "sync; dd if=/dev/urandom of=/dev/vda bs=1M count=8 oflag=direct");
    let unread = world.try_run("diff web well");
    assert!(unread.code == 1 && !unread.stderr.contains("panicked"), "{unread:?}");
    recover("a corrupt filesystem");
}
