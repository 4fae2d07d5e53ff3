//! The .deb and the tarball, made of the binary under test. `tests/installed` does the same from a release build.

use belay_tests::{Outcome, World};

use crate::assert_has;

#[test]
fn the_packages_have_a_manual_and_completions_and_run_the_demo_without_root() {
    let world = World::new();
    let mut package = world.command(concat!(env!("CARGO_MANIFEST_DIR"), "/../tui/package"));
    // The test on Kubernetes builds the worker's image.
    package.env("BELAY_WORKER_IMAGE", "0");
    Outcome::of(package.arg(world.path("dist")).env("BELAY_BIN", world.program())).succeeded("tui/package");
    let world = world.unprivileged();
    world.sh("dpkg-deb -x ../dist/*.deb deb; mkdir tar; tar -xf ../dist/*.tar.gz -C tar --strip-components 1; diff -r deb/usr tar");
    assert_has(&world.sh("dpkg-deb -f ../dist/*.deb Depends"), "libc6 (>= 2.");
    let sum = world.sh("sha256sum < ../dist/*.tar.gz | cut -c -64");
    assert_has(
        &world.sh("ruby -c ../dist/belay.rb && cat ../dist/belay.rb"),
        &format!("sha256 \"{}\"", sum.trim()),
    );
    let manifest: toml::Table = world.read("dist/Cargo.toml").parse().unwrap();
    let download = &manifest["package"]["metadata"]["binstall"]["overrides"]["x86_64-unknown-linux-gnu"];
    world.sh(&format!("curl -s {} | tar -tz {}", download["pkg-url"], download["bin-dir"]));
    assert_has(&world.sh("zcat tar/share/man/man1/belay-sandbox-create.1.gz"), r"\-\-folder");
    world.sh("cd tar/share; ls man/man1/belay.1.gz zsh/vendor-completions/_belay fish/vendor_completions.d/belay.fish
        . bash-completion/completions/belay; complete -p belay");
    world.sh(r"cd tar/share/doc/belay/docs; grep -ohP '\]\(\K[^)#:]+(?=[)#])' *.md | xargs ls");
    let demo = "cd /; PATH=$OLDPWD/deb/usr/bin:$PATH; belay demo --folder --no-dashboard; belay rewind demo -y; belay cat demo .env";
    assert_has(&world.sh(demo), "SHOP_SECRET");
}
