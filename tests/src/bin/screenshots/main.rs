//! Makes the pictures in `screenshots/` by running the demo and pressing keys in the real dashboard.

mod agent;
mod picture;
mod review;

use std::path::Path;
use std::time::Duration;

use belay_tests::{Terminal, World};

use crate::picture::{Painter, write_gif};

const SIZE: (u16, u16) = (170, 38);
const SMALL_SIZE: (u16, u16) = (96, 21);
const ANIMATION_SIZE: (u16, u16) = (124, 36);
const QUIET: Duration = Duration::from_millis(400);

fn main() {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../screenshots");
    let world = World::with_image();
    world.sh("echo 'Ask about gift cards.' > ideas.md");
    world.run("sandbox create notes --folder .");
    assert_eq!(world.json("demo -y")["kind"], "machine");
    let line =
        world.run("cat demo /srv/shop/shop.py").lines().position(|line| line.contains("3.50")).unwrap() + 1;
    world.run(&format!("comment demo /srv/shop/shop.py:{line} 'Nobody asked for this'"));
    for theme in ["dark", "light"] {
        stills(&world, theme, &directory);
        agent::still(theme, &directory);
    }
    animation(&directory);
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
    terminal.press("\r").see(&["def discount"]).press("n").settle(QUIET);
    shoot("diff", "Nobody asked");
    terminal.press("b");
    shoot("blame", "from the start");
    terminal.press("bH");
    shoot("history", "restores the selected version");
    terminal.press("\x1b").settle(QUIET);
    select(&terminal, "coupons=");
    terminal.press("]]3j");
    shoot("packages", "downgraded");
    select(&terminal, "wrong tax");
    terminal.press("x").settle(QUIET).press("j");
    shoot("trace", "load devices");
    select(&terminal, "discounts work");
    terminal.press("[[[r").see(&["undoes"]).press("keep the orders table");
    shoot("rewind", "orders table");
    let small = open(world, theme, SMALL_SIZE);
    Painter::new(16)
        .paint(&small.see(&["FAIL"]).settle(QUIET).screen())
        .write_png(&directory.join(format!("output-{theme}.png")));
}

/// Films a review of the demo in a folder: a failure's output, a middle step undone, a dropped hunk and a comment.
fn animation(directory: &Path) {
    let world = World::new();
    world.run("demo --folder -y");
    let (terminal, mut painter) = (open(&world, "dark", ANIMATION_SIZE), Painter::new(10));
    let mut frames = Vec::new();
    let mut film = |keys: &str, expected: &str, delay: u16| {
        frames.push((painter.paint(&terminal.press(keys).see(&[expected]).settle(QUIET).screen()), delay));
    };
    film("k", "FAIL", 300);
    film("j", "only-copy", 50);
    film("j", "VERSION", 50);
    film("j", "TAX_RATE = 0.02", 200);
    film("u", "[x] config.py", 260);
    film("\r", "took back", 180);
    film("jj", "Files 2", 160);
    film("\r", "FREE_SHIPPING_FROM = 40", 120);
    film("n", "return 3.50", 160);
    film("u", "restores", 240);
    film("\r", "took back 1 line", 160);
    film("n", "def discount", 100);
    film("#", "Comment on", 60);
    film("Refuse a coupon that is not known", "not known", 180);
    film("\r", "not sent yet", 220);
    film("b", "from the start", 380);
    write_gif(&frames, &directory.join("undo.gif"));
}
