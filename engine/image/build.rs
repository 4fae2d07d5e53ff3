//! Builds the guest agent as a static executable, for the engine to embed.

use std::env;
use std::path::PathBuf;
use std::process::Command;

#[path = "../base/choose_system.rs"]
#[expect(dead_code, reason = "its `main` is for the crates that build nothing else")]
mod choose_system;

fn main() {
    let variable = |name| PathBuf::from(env::var_os(name).unwrap_or_else(|| panic!("cargo sets {name}")));
    for input in ["../guest", "../wire", "../../Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let target = env::var("TARGET").expect("cargo sets TARGET");
    // Only Linux has containers and machines for it to run in.
    if choose_system::choose() != "linux" {
        return;
    }
    // The outer cargo holds the lock on its own target directory. The explicit target keeps the static flag
    // away from procedural macros. A check and a build each have an output directory, and can share this one.
    let output = variable("OUT_DIR");
    let directory = output.ancestors().nth(2).unwrap_or(&output).join("belay-static-guest");
    let status = Command::new(variable("CARGO"))
        .args(["build", "--quiet", "--package", "belay-guest", "--profile", "guest", "--target", &target])
        .arg("--target-dir")
        .arg(&directory)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cargo starts");
    assert!(status.success(), "the guest agent did not build");
    println!("cargo::rustc-env=BELAY_GUEST={}", directory.join(target).join("guest/belay-guest").display());
}
