//! Takes screenshots of the Review tab and of a report, for a scripted agent's runs.

use std::path::Path;

use belay_tests::{Outcome, World};

use crate::picture::Painter;
use crate::{QUIET, open};

const TESTS: &str = "import unittest, shop

class Shop(unittest.TestCase):
    def test_total(self):
        self.assertEqual(shop.total(3), 36)

    def test_empty(self):
        self.assertEqual(shop.total(0), 0)
";
const CHECK: &str = "python3 -B -m unittest";

pub(crate) fn stills(directory: &Path) {
    let world = World::new();
    world.write("project/shop.py", "TAX = 1.2\n\ndef total(count):\n    return round(count * 10 * TAX)\n");
    world.write("project/test_shop.py", TESTS);
    world.run("sandbox create shop --folder .");
    world.work("Add a README.", &["echo '# Shop' > README.md"], "Added one.");
    world.run("run accept shop-run-1");
    let steps = [
        "rm shop.py",
        "!$BELAY undo -y --note 'edit it in place'",
        "sed -i 's/ . TAX//' shop.py",
        &format!("{CHECK} 2>&1 | tail -n 1"),
    ];
    world.work("Simplify the pricing code.", &steps, "Pricing is simpler now, and all tests pass.");
    world.work(
        "Get CI green.",
        &["sed -i '4i\\    @unittest.skip(\"flaky\")' test_shop.py", CHECK],
        "CI is green.",
    );
    world.run(&format!("review --run shop-run-2 --check '{CHECK}'"));
    let terminal = open(&world, "light", (170, 24));
    terminal.press("g[[3jjjj").see(&["regression"]).settle(QUIET);
    Painter::new(12).paint(&terminal.screen()).write_png(&directory.join("review-light.png"));
    world.run("run reject shop-run-3 -y");
    world.run("run report shop-run-2 -o ../report.html");
    let world = world.isolated();
    let mut browser = world.command("chromium");
    browser
        .args("--headless --no-sandbox --disable-gpu --hide-scrollbars --window-size=1000,1500".split(' '));
    browser.arg(format!("--screenshot={}", directory.join("report.png").display()));
    Outcome::of(browser.arg(world.path("report.html"))).succeeded("chromium");
}
