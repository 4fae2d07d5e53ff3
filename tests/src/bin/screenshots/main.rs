//! Makes the pictures in `screenshots/` by running the demo and pressing keys in the real dashboard.

mod agent;
mod picture;
mod review;

use std::path::Path;
use std::time::Duration;

use belay_tests::{Terminal, World};

use crate::picture::{Painter, write_gif};

const SIZE: (u16, u16) = (170, 34);
const ANIMATION_SIZE: (u16, u16) = (138, 30);
const QUIET: Duration = Duration::from_millis(400);

fn main() {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../screenshots");
    let world = World::with_image();
    world.sh("echo 'Ask about gift cards.' > ideas.md");
    world.run("sandbox create notes --folder .");
    assert_eq!(world.json("demo -y")["kind"], "machine");
    for theme in ["dark", "light"] {
        stills(&world, theme, &directory);
        agent::still(theme, &directory);
    }
    animation(&world, &directory);
    review::stills(&directory);
}

fn open(world: &World, theme: &str, size: (u16, u16)) -> Terminal {
    world.configure(&format!("theme = {theme:?}"));
    let terminal = Terminal::run(
        world.belay([""; 0]).env("COLORTERM", "truecolor").current_dir(world.path("")),
        size,
        true,
    );
    terminal.see(&["Timeline"]).settle(QUIET);
    terminal
}

/// Selects the newest row of the timeline that has `text`.
fn select(terminal: &Terminal, text: &str) {
    terminal.press(&format!("2g/{text}\r")).settle(QUIET).press("\x1b").settle(QUIET);
}

fn stills(world: &World, theme: &str, directory: &Path) {
    let (terminal, mut painter) = (open(world, theme, SIZE), Painter::new(12));
    let mut shoot = |name: &str, expected: &str| {
        painter
            .paint(&terminal.see(&[expected]).settle(QUIET).screen())
            .write_png(&directory.join(format!("{name}-{theme}.png")));
    };
    select(&terminal, "migrate");
    shoot("timeline", "table products");
    select(&terminal, "discounts.sed");
    terminal.press("3j\r");
    shoot("diff", "def discount");
    terminal.press("H");
    shoot("history", "restores the selected version");
    terminal.press("\x1b").settle(QUIET);
    select(&terminal, "coupons");
    terminal.press("]3j");
    shoot("packages", "downgraded");
    select(&terminal, "wrong tax");
    terminal.press("x").settle(QUIET).press("j");
    shoot("trace", "load devices");
    select(&terminal, "rm -rf");
    terminal.press("]]").settle(QUIET);
    select(&terminal, "discounts work");
    terminal.press("r").see(&["undoes"]).press("keep the orders table");
    shoot("rewind", "orders table");
}

fn animation(world: &World, directory: &Path) {
    let (terminal, mut painter) = (open(world, "dark", ANIMATION_SIZE), Painter::new(10));
    let mut frames = Vec::new();
    let mut film = |keys: &str, expected: &str, delay: u16| {
        frames.push((painter.paint(&terminal.press(keys).see(&[expected]).settle(QUIET).screen()), delay));
    };
    film("jjjj", "table products", 240);
    film("k", "invoices/", 200);
    film("kk]]", "redis-server *", 200);
    film("jjjj[[", "No file changed", 70);
    film("r", "undoes", 280);
    film("\r", "is back at", 180);
    world.run("exec demo -- curl -fsS localhost:8000");
    film("", "you curl", 30);
    film("@]]]", "exec curl", 350);
    write_gif(&frames, &directory.join("undo.gif"));
}
