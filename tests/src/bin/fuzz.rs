//! Hands libFuzzer's inputs to the target that `TARGET` names. `tests/fuzz` builds and runs it.
#![no_main]

use std::sync::LazyLock;

static TARGET: LazyLock<fn(&[u8]) -> bool> = LazyLock::new(|| {
    let name = std::env::var("TARGET").unwrap_or_default();
    belay_engine::fuzz_target(&name).unwrap_or_else(|| panic!("there is no target {name:?}"))
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    TARGET(input);
});
