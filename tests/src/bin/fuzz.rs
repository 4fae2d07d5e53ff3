//! Hands libFuzzer's inputs to the target that `TARGET` names. `tests/fuzz` builds and runs it.
#![no_main]

use std::sync::LazyLock;

use belay_base::fuzzing::Target;

static TARGET: LazyLock<Target> =
    LazyLock::new(|| match std::env::var("TARGET").unwrap_or_default().as_str() {
        "archive" => belay_remote::fuzz::run,
        "channel" => belay_net::fuzz::run,
        "secrets" => belay_net::secrets::fuzz::run,
        "ext4" => belay_image::ext4::fuzz::run,
        "fuse" => belay_backends::machine::mount::fuzz::run,
        "hook" => belay_agents::fuzz::run,
        "packages" => belay_tree::packages::fuzz::run,
        "transcript" => belay_review::fuzz::run,
        name => panic!("there is no target {name:?}"),
    });

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    TARGET(input);
});
