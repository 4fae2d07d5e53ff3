//! Runs machine tests again, under the `kvm` driver. `BELAY_LAB` names others, as for `cargo test`.

use belay_tests::{KvmHost, Outcome, World};

use crate::assert_has;

/// Three of the others stop and start their machines too.
const TESTS: &str = "machine_faults:: machine_random:: --skip each_stop_and_start";

#[test]
fn machine_tests_pass_under_the_kvm_driver() {
    let tests = std::env::var("BELAY_LAB").unwrap_or_else(|_| TESTS.to_owned());
    let host = KvmHost::find();
    if host.is_lab {
        let refused = World::new().try_run("sandbox create web --driver kvm");
        assert_has(&refused.stderr, "the kvm driver does not work here");
    }
    let run = || {
        let mut command = host.own_program();
        command.args(["--skip", "lab::"]).args(tests.split(' '));
        command
    };
    assert_has(&Outcome::of(run().arg("--list")).succeeded("the list of tests"), ": test");
    assert!(run().status().unwrap().success());
}
