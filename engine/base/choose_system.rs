//! The build script of each crate that has code for only some systems. It sets two `cfg` names:
//!
//! - `sys` is `"linux"`, `"macos"` or `"portable"`: the system under `belay_base::sys`.
//! - `machines` is set where machines can run.

fn main() {
    choose();
}

/// Returns the value of `sys`.
pub(crate) fn choose() -> String {
    let variable = |name: &str| std::env::var(name).ok();
    let own = match variable("CARGO_CFG_TARGET_OS").filter(|_| variable("CARGO_FEATURE_PORTABLE").is_none()) {
        Some(name) if name == "linux" || name == "macos" => name,
        _ => "portable".to_owned(),
    };
    // belay-base chooses, and passes its choice on to the others.
    let system = variable("DEP_BELAY_BASE_SYS").unwrap_or(own);
    if variable("CARGO_MANIFEST_LINKS").is_some() {
        println!("cargo::metadata=sys={system}");
    }
    println!("cargo::rerun-if-changed=../base/choose_system.rs");
    println!("cargo::rustc-check-cfg=cfg(sys, values(\"linux\", \"macos\", \"portable\"))");
    println!("cargo::rustc-check-cfg=cfg(machines)");
    println!("cargo::rustc-cfg=sys=\"{system}\"");
    if system == "linux" && variable("CARGO_CFG_TARGET_ARCH").is_some_and(|name| name == "x86_64") {
        println!("cargo::rustc-cfg=machines");
    }
    system
}
