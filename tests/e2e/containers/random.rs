//! Random steps, undos, rewinds and restarts in a home that has files already, against a model that only remembers what
//! it saw. In the end all is applied, and that is undone.

use proptest::prelude::*;
use proptest::sample::Index;

use super::{LIST, container, home_of, real_home};

#[derive(Clone, Debug)]
enum Event {
    Step(Vec<String>),
    UndoAndRedo(bool),
    Rewind(Index),
    Stop,
}

fn path() -> impl Strategy<Value = String> {
    prop::collection::vec(prop::sample::select(vec!["a", "b", "a b", "日"]), 1..4)
        .prop_map(|parts| format!("'{}'", parts.join("/")))
}

/// A shell line. One that the filesystem refuses is simply no edit.
fn edit() -> impl Strategy<Value = String> {
    let line = prop::sample::select(vec![
        "mkdir -p \"$(dirname P)\"; echo N >> P",
        "mkdir -p \"$(dirname P)\"; echo N > P",
        "mkdir -p P",
        "rm -rf P",
        "rm -rf P; mkdir -p P",
        "rm -rf P; echo N > P",
        "ln -sT nowhere-N P",
        "mv -T P Q",
        "test -f P && chmod 7$((N % 8))0 P",
        "touch -c P",
    ]);
    (line, path(), path(), 0..100_u8)
        .prop_map(|(line, p, q, n)| line.replace('P', &p).replace('Q', &q).replace('N', &n.to_string()))
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        8 => prop::collection::vec(edit(), 1..4).prop_map(Event::Step),
        4 => any::<bool>().prop_map(Event::UndoAndRedo),
        3 => any::<Index>().prop_map(Event::Rewind),
        1 => Just(Event::Stop),
    ]
}

proptest! {
    #![proptest_config(crate::seeded(crate::rounds(20) as u32))]
    #[test]
    fn every_home_comes_back_exactly(tree in prop::collection::vec(edit(), 5..25), events in prop::collection::vec(event(), 5..25), is_held: bool) {
        let quietly = |lines: &[String]| format!("cd; set +e; {{ {}; }} 2>/dev/null; true", lines.join("; "));
        // One directory is too large to be read when it is deleted.
        let world = container(&format!("mkdir -p b/b; (cd b/b; seq 301 | xargs touch); {}", quietly(&tree)));
        if is_held {
            // An overlay keeps the names of open files and directories, whatever happens below it.
            world.run("exec app --detach -- bash -c 'cd; shopt -s globstar; for path in **/[!0-9]*; do exec {n}< \"$path\"; done 2>/dev/null; exec sleep 1000'");
        }
        let (real, head) = (real_home(&world), || world.json("sandbox show app")["head"].as_str().unwrap().to_owned());
        let (mut seen, mut last) = (vec![(head(), real.clone())], None);
        for event in events {
            let before = home_of(&world, "app");
            match event {
                Event::Step(lines) => {
                    let after = super::step(&world, &format!("{}; {LIST}", quietly(&lines))).trim().to_owned();
                    let number = world.json("step ls app --last 1")[0]["step"].clone();
                    last = (after != before).then_some((number, before));
                    seen.push((head(), after));
                }
                Event::UndoAndRedo(is_redone) => {
                    let Some((number, earlier)) = last.take() else { continue };
                    prop_assert_eq!(&world.json(&format!("undo app --step {number} -y"))["complete"], true);
                    prop_assert_eq!(home_of(&world, "app"), earlier);
                    if is_redone {
                        world.run("redo app -y");
                        prop_assert_eq!(home_of(&world, "app"), before);
                    }
                }
                Event::Rewind(target) => {
                    let (id, then) = target.get(&seen).clone();
                    let saved = world.json(&format!("rewind app --to {id} -y"))["saved"].as_str().unwrap().to_owned();
                    prop_assert_eq!(home_of(&world, "app"), then);
                    seen.push((saved, before));
                    last = None;
                }
                Event::Stop => {
                    world.run("sandbox stop app");
                    prop_assert_eq!(home_of(&world, "app"), before);
                }
            }
        }
        prop_assert_eq!(&real_home(&world), &real);
        let (home, applied) = (home_of(&world, "app"), world.json("apply app -y"));
        prop_assert_eq!(&real_home(&world), &home);
        prop_assert_eq!(home_of(&world, "app"), home);
        if !applied["step"].is_null() {
            world.run(&format!("undo app --step {} -y", applied["step"]));
            prop_assert_eq!(real_home(&world), real);
        }
    }
}
