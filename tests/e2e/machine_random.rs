//! Random checkpoints and rewinds of a busy guest that checks itself. `BELAY_ROUNDS` makes it a soak test.

use belay_tests::World;

/// Ends once each worker has checked all of its pages anew, and fails if one has ended.
const CHECK: &str = r#"for cpu in 0 1; do
    read -r first < /dev/shm/steps-$cpu || :; now=$first
    while ((now < first + 17)); do kill -0 $(</root/pid-$cpu) || { cat /root/log-$cpu; dmesg | tail; exit 1; }; sleep 0.1; read -r now < /dev/shm/steps-$cpu || :; done
done"#;

#[test]
fn a_guest_with_two_processors_finds_no_mismatch_and_a_clean_filesystem() {
    let world = World::with_image().unprivileged();
    world.run("sandbox create web --cpus 2");
    world.write("project/churn.py", include_str!("scripts/churn.py"));
    world.run("cp churn.py web:/root/");
    world.inside(
        "web",
        "for cpu in 0 1; do python3 churn.py $cpu >log-$cpu 2>&1 & echo $! > pid-$cpu; done
         until test -s /dev/shm/steps-0 -a -s /dev/shm/steps-1; do kill -0 $(<pid-0) $(<pid-1); sleep 0.2; done",
    );
    let mut state = 1_u64;
    let mut below = |bound: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize % bound
    };
    let mut saved = Vec::new();
    for round in 0..crate::rounds(5) {
        match below(if round < 2 { 1 } else { 5 }) {
            0 | 1 => saved.push(world.json("checkpoint web")["id"].clone()),
            kind => {
                // A stopped machine is loaded whole, and so shows a page that a checkpoint has missed.
                (kind == 2).then(|| world.run("sandbox stop web"));
                saved.push(
                    world.json(&format!("rewind web -y --to {}", saved[below(saved.len())]))["saved"].clone(),
                );
            }
        }
        world.inside("web", CHECK);
    }
    assert!(world.json("log web").as_array().unwrap().iter().any(|entry| entry["kind"] == "rewind"));

    world.run("cp /sbin/e2fsck.static web:/root/");
    world.inside("web", "kill $(<pid-0) $(<pid-1); until mount -o remount,ro /; do sleep 0.2; done; ./e2fsck.static -fn /dev/vda");
}
