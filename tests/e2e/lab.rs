//! Runs machine tests again, under the `kvm` driver. `BELAY_LAB` names others, as for `cargo test`.

use belay_tests::{KvmHost, Outcome, World};

use crate::assert_has;

/// Three of the others stop and start their machines too.
const TESTS: &str = "machine_faults:: machine_random:: --skip each_stop_and_start";

#[test]
fn machine_tests_pass_under_the_kvm_driver() {
    let filters = std::env::var("BELAY_LAB").unwrap_or_else(|_| TESTS.to_owned());
    let mut host = KvmHost::find();
    if host.is_lab {
        let refused = World::new().try_run("sandbox create web --driver kvm");
        assert_has(&refused.stderr, "the kvm driver does not work here");
    }
    let listed = Outcome::of(host.own_program().args(["--list", "--skip", "lab::"]).args(filters.split(' ')))
        .succeeded("the list of tests");
    let tests = Vec::from_iter(listed.lines().filter_map(|line| line.strip_suffix(": test")));
    assert!(!tests.is_empty(), "no test matches {filters}");

    // A guest inside an emulated guest now and then stalls or crashes on a busy host. So one test may run a second
    // time, in a new lab. On real KVM, none may.
    let mut may_retry = host.is_lab;
    for test in tests {
        if !host.passes(test) {
            assert!(std::mem::take(&mut may_retry), "{test} failed");
            eprintln!("{test} failed, and runs again in a new lab");
            host = KvmHost::find();
            assert!(host.passes(test), "{test} failed twice");
        }
    }
}
