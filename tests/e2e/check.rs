//! `belay check` and its repair, on stores that were really damaged.

use std::fs;
use std::path::PathBuf;

use belay_tests::World;
use serde_json::{Value, json};

use crate::{assert_has, assert_refused, fields};

fn packs(world: &World) -> Vec<PathBuf> {
    fs::read_dir(world.store().join("packs")).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// The pack that a new checkpoint wrote.
fn checkpoint(world: &World, name: &str) -> PathBuf {
    let before = packs(world);
    world.run(&format!("checkpoint {name}"));
    packs(world).into_iter().find(|pack| !before.contains(pack)).unwrap()
}

/// Checkpoints 1 and 2 have `data`, which is in the pack that is returned. Checkpoint 3 has only `small`.
fn history() -> (World, PathBuf) {
    let world = World::new();
    world.sh("echo 0 > small");
    world.track();
    world.sh("head -c 1000000 /dev/urandom | tee ../data > data; echo 1 > small");
    let pack = checkpoint(&world, "app");
    world.sh("echo 2 > small; $BELAY checkpoint app; rm data; echo 3 > small; $BELAY checkpoint app");
    assert_has(&world.run("check"), "the store is intact: 4 checkpoints, 4 packs");
    (world, pack)
}

fn alter(pack: &PathBuf, change: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut bytes = fs::read(pack).unwrap();
    change(&mut bytes);
    fs::write(pack, &bytes).unwrap();
    bytes
}

#[track_caller]
fn assert_found(world: &World, kind: &str, affected: Value) {
    let outcome = world.try_run("check --json");
    let audit: Value = serde_json::from_str(&outcome.stdout).unwrap();
    assert_eq!((outcome.code, fields(&audit["problems"], &["kind"]).join(" ")), (1, kind.to_owned()));
    assert_eq!(audit["affected"], affected);
}

#[test]
fn a_flipped_bit_costs_one_file_and_the_damaged_pack_is_kept() {
    let (world, pack) = history();
    let damaged = alter(&pack, |bytes| bytes[500_000] ^= 1);
    assert_found(&world, "altered_pack", json!(["app-ckpt-1", "app-ckpt-2"]));
    assert_refused(&world, "rewind app --to 2 -y", "belay check");

    let repair = world.json("check --repair")["repair"].clone();
    assert_eq!(
        fields(&repair["lost"], &["checkpoint", "paths"]),
        [r#"app-ckpt-1 ["data"]"#, r#"app-ckpt-2 ["data"]"#]
    );
    assert_eq!(world.json("checkpoint ls")[1]["warnings"], json!(["lost to damage: data"]));
    assert_eq!(fs::read(repair["set_aside"][0].as_str().unwrap()).unwrap(), damaged);
    world.sh("echo mine > data");
    assert_has(&world.try_run("rewind app --to 1 -y").stderr, "data (lost to damage)");
    world.run("prune -y");
    assert_eq!(
        (world.sh("cat small data"), &world.json("check")["ok"]),
        ("1\nmine\n".to_owned(), &json!(true))
    );
}

#[test]
fn a_pack_that_has_lost_only_its_tables_loses_nothing() {
    let (world, pack) = history();
    alter(&pack, |bytes| bytes.truncate(bytes.len() - 300));
    assert_found(&world, "cut_pack", json!(["app-ckpt-1", "app-ckpt-2"]));
    assert_eq!(world.json("check --repair")["repair"]["lost"], json!([]));
    world.sh("$BELAY rewind app --to 1 -y; cmp data ../data");
}

#[test]
fn what_a_missing_pack_had_is_taken_from_the_live_folder() {
    let (world, pack) = history();
    fs::remove_file(pack).unwrap();
    assert_found(&world, "missing_pack", json!(["app-ckpt-1", "app-ckpt-2"]));
    assert_has(&world.try_run("check").stdout, "affected, 2 of 4: app-ckpt-1, app-ckpt-2");

    world.sh("cp ../data elsewhere");
    assert_has(&world.run("check --repair"), "lost from app-ckpt-1: .\n");
    assert_eq!(crate::numbers(&world, "app"), [0, 1, 2, 3]);
    world.sh("$BELAY diff app 0 1; $BELAY rewind app --to 2 -y; cmp data ../data");
    assert_has(&world.try_run("rewind app --to 1 -y").stderr, "lost to damage");
    world.sh("cmp data ../data; $BELAY checkpoint app; $BELAY rewind app --to 0 -y; [ $(ls) = small ]");
}

#[test]
fn a_file_whose_only_copy_was_lost_is_saved_again_though_its_stamp_is_the_same() {
    let world = World::new();
    world.sh("head -c 1000000 /dev/urandom | tee ../data > data; sleep 0.1");
    world.track();
    fs::remove_file(&packs(&world)[0]).unwrap();
    assert_eq!(world.json("check --repair")["repair"]["lost"], json!([]));
    world.sh("$BELAY checkpoint app; rm data; $BELAY rewind app --to 0 -y; cmp data ../data");
}

#[test]
fn a_wrong_or_lost_catalog_costs_no_pack() {
    let (world, pack) = history();
    let catalog = rusqlite::Connection::open(world.store().join("catalog.db")).unwrap();
    catalog.execute("UPDATE packs SET id = id + 1 WHERE bytes > 1000000", []).unwrap();
    drop(catalog);
    world.sh("echo 4 > small; $BELAY checkpoint app; $BELAY prune -y || true");
    assert!(pack.exists());
    assert_found(&world, "missing_pack stray_pack", json!(["app-ckpt-1", "app-ckpt-2"]));
    assert_eq!(world.json("check --repair")["repair"]["lost"], json!([]));
    world.sh("$BELAY rewind app --to 1 -y; cmp data ../data");

    let before = packs(&world);
    world.sh("rm ../store/catalog.db; echo commits > ../store/catalog.db-wal");
    assert_refused(&world, "sandbox create app --folder .", "no catalog says what");
    assert_eq!((packs(&world), world.read("store/catalog.db-wal")), (before, "commits\n".to_owned()));
}

#[test]
fn nothing_is_given_up_while_a_folder_is_out_of_reach() {
    let (world, pack) = history();
    alter(&pack, |bytes| bytes[500_000] ^= 1);
    world.sh("cp ../data .; mv ../project ../away");
    let repair = world.try_run("check --repair");
    assert_has(&repair.stderr, "app is left as it is");
    assert_eq!(repair.code, 1);
    world.sh("mv away project");
    world.configure("[store]\nmax_size = \"1M\"");
    assert_eq!(world.json("check --repair")["repair"]["lost"], json!([]));
    world.configure("");
    world.sh("rm data; $BELAY rewind app --to 1 -y; cmp data ../data");
    assert_has(
        &world.json("forget app data -y")["warnings"].to_string(),
        "is damaged, and may still have it",
    );
}

#[test]
fn packs_that_piled_up_are_pruned_with_few_file_descriptors() {
    let world = World::new();
    world.track();
    world.sh(
        "flock ../store/locks/upkeep bash -c 'for n in {1..160}; do echo $n > a; $BELAY checkpoint; done'",
    );
    world.sh("ulimit -n 280; $BELAY sandbox rm app -y");
    assert_eq!(packs(&world), [] as [PathBuf; 0]);
}

#[test]
fn lost_memory_is_taken_from_a_running_machine_and_a_stopped_one_boots_from_its_disk() {
    let world = World::with_image();
    world.run("sandbox create web");
    let image = packs(&world);
    let sum = world
        .inside("web", "echo disk > /root/note; head -c 20000000 /dev/urandom | tee /dev/shm/data | md5sum");
    world.run("checkpoint web");
    // Random bytes are stored as they are, unless they share a frame with pages that compress. Any other page may have
    // changed in the machine since.
    let script = "for n in $(seq 10); do dd if=/dev/shm/data bs=32 skip=$((n * 51200)) count=1; done";
    let samples = world.try_run(&format!("exec web --no-checkpoint -- sh -c '{script}'")).bytes;
    let damage = || {
        let own = packs(&world).into_iter().filter(|pack| !image.contains(pack));
        let place = |pack: PathBuf| {
            let bytes = fs::read(&pack).ok()?;
            Some((samples.chunks(32).find_map(|sample| bstr::ByteSlice::find(&bytes[..], sample))?, pack))
        };
        let places = Vec::from_iter(own.filter_map(place));
        assert!(!places.is_empty(), "no pack has a sample");
        places.into_iter().for_each(|(at, pack)| drop(alter(&pack, |bytes| bytes[at] ^= 1)));
    };
    let lost = || fields(&world.json("check --repair")["repair"]["lost"], &["checkpoint", "memory"]);
    damage();
    assert_found(&world, "altered_pack", json!(["web-ckpt-1"]));
    assert_eq!(lost(), [""; 0]);
    world.run("sandbox stop web");
    world.run("prune -y");
    assert_eq!(world.inside("web", "md5sum < /dev/shm/data"), sum);

    world.run("sandbox stop web");
    damage();
    assert_eq!(lost()[0], "web-ckpt-1 true");
    world.run("rewind web --to 1 -y");
    assert_eq!(world.inside("web", "cat /root/note; ls /dev/shm"), "disk");
}
