//! Containers, run by a user who is not root.

mod agents;
mod apply;
mod faults;
mod history;
mod isolation;
mod processes;
mod random;

use belay_tests::{Outcome, World};

/// Lists each path below the working directory with its type, mode, link and contents.
const LIST: &str =
    "find . -mindepth 1 -printf '%p %y %m %l\\n' | sort; find . -type f -print0 | sort -z | xargs -0r cksum";

/// A world whose home is prepared by `script`, with the container `app`.
fn container(script: &str) -> World {
    let world = World::for_containers("");
    world.sh(&format!("cd; {script}"));
    world.run("sandbox create app --container .");
    world
}

/// Runs a bash script as a step of `app`. It must succeed.
#[track_caller]
fn step(world: &World, script: &str) -> String {
    Outcome::of(&mut world.belay(["exec", "app", "--", "bash", "-ec", script])).succeeded(script)
}

fn real_home(world: &World) -> String {
    world.sh(&format!("cd; {LIST}")).trim().to_owned()
}

/// The home as the programs of `sandbox` see it.
fn home_of(world: &World, sandbox: &str) -> String {
    world.inside(sandbox, &format!("cd; {LIST}"))
}

/// The paths of a diff's files, each after its change, with `~` for the home.
fn changes(world: &World, diff: &serde_json::Value) -> Vec<String> {
    let home = world.path("home").display().to_string();
    crate::fields(&diff["files"], &["change", "path"]).iter().map(|line| line.replace(&home, "~")).collect()
}
