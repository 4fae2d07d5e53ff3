//! The image with the tools. Tests start in the order of their names, so it is built while the others run.

use belay_tests::World;

use crate::fields;

#[test]
fn the_same_packages_in_any_order_are_one_image() {
    let world = World::with_tools();
    let name = fields(&world.json("image ls"), &["name"]).concat();
    let flags: String =
        name.split_once('+').unwrap().1.rsplit(',').map(|name| format!(" --package {name}")).collect();
    assert_eq!(world.json(&format!("sandbox create web --package git{flags}"))["image"], name);
    assert_eq!(fields(&world.json("image ls"), &["default", "sandboxes"]), [r#"true ["web"]"#]);
    assert_eq!(world.inside("web", "modprobe dummy; lsmod | grep -c ^dummy"), "1");
}
