//! Eight processes on one store. `BELAY_ROUNDS` is how many commands each runs.

use belay_tests::World;

use crate::rounds;

const SANDBOXES: [&str; 4] = ["a", "b", "c", "d"];
const KEPT: usize = 4;

/// Some of it is the same in every sandbox, and at other times.
fn content(round: usize) -> String {
    (0..20_000)
        .map(|line| format!("{}\n", line * (round % 7 + 1) + round / 7 * usize::from(line < 9)))
        .collect()
}

/// Writes, saves, goes back, and removes what is old.
fn own(world: &World, name: &str) {
    let file = format!("{name}/file");
    for round in 0..rounds(24) / 3 {
        world.write(&file, content(round));
        world.run(&format!("checkpoint {name} --label r{round}"));
        let earlier = round.saturating_sub(round % KEPT);
        world.run(&format!("rewind {name} --to r{earlier} -y"));
        assert!(world.read(&file) == content(earlier), "{name} at r{earlier}");
        if let Some(old) = round.checked_sub(KEPT) {
            world.run(&format!("checkpoint rm {name} r{old} -y"));
        }
    }
}

/// Its checkpoints may be removed while it reads them.
fn visit(world: &World, name: &str) {
    for round in 0..rounds(24) {
        let oldest = || {
            let labels = crate::fields(&world.json(&format!("checkpoint ls {name}")), &["label"]);
            labels.iter().find_map(|label| label.strip_prefix('r')?.parse::<usize>().ok()).unwrap_or_default()
        };
        let (line, expected) = match round % 6 {
            0 => (format!("checkpoint {name}"), None),
            1 => ("prune -y".to_owned(), None),
            2 => ("check".to_owned(), None),
            3 => (format!("diff {name} 0 r{}", oldest()), None),
            4 => (format!("search {name} '^19999$' --all"), None),
            _ => Some(oldest())
                .map(|old| (format!("cat {name} file --at r{old}"), Some(content(old))))
                .unwrap(),
        };
        let outcome = world.try_run(&line);
        let is_gone = matches!(round % 6, 3 | 5) && outcome.stderr.contains("has no checkpoint");
        if !is_gone {
            let printed = outcome.succeeded(&line);
            assert!(expected.is_none_or(|expected| expected == printed), "{line}");
        }
    }
}

#[test]
fn eight_processes_checkpoint_rewind_prune_and_read_at_once() {
    let (world, names) = (&World::new(), SANDBOXES);
    for name in &names {
        world.write(&format!("{name}/file"), "19999\n");
        world.run(&format!("sandbox create {name} --folder ../{name}"));
        world.run(&format!("sandbox retain {name} --all-hours 0 --hourly-days 0 --daily-days 0 --last 3"));
    }
    std::thread::scope(|scope| {
        for name in &names {
            scope.spawn(|| own(world, name));
            scope.spawn(|| visit(world, name));
        }
    });
    let last = rounds(24) / 3;
    for (name, round) in
        names.iter().flat_map(|name| (last.saturating_sub(KEPT)..last).map(move |round| (name, round)))
    {
        assert!(world.run(&format!("cat {name} file --at r{round}")) == content(round), "{name} at r{round}");
    }
    assert_eq!(world.json("check")["ok"], true);
}
