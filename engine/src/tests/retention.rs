//! Which checkpoints thinning removes, and what is left afterwards.

use belay_base::error::ErrorKind;
use belay_base::ids::CheckpointNumber;
use belay_catalog::retention::Retention;
use belay_history::thinning::prune::{plan_pruning, prune, remove_checkpoint, thin};

use super::memory::Scene;

const ONLY_THE_LAST: Retention =
    Retention { all_hours: 0, hourly_days: 0, daily_days: 0, last: 1, guard_days: 0, run_days: 0 };

fn thin_to(scene: &Scene, retention: Retention) -> Vec<u64> {
    scene.sandbox.set_retention(retention).unwrap();
    thin(&scene.sandbox.engine).unwrap();
    scene.numbers()
}

#[test]
fn the_first_the_labelled_and_head_stay_and_can_be_rewound_to() {
    let scene = Scene::new();
    scene.steps(&["a", "b", "c", "d", "e", "f"]);
    scene.sandbox.label(CheckpointNumber(2), "good").unwrap();
    scene.rewind(4);
    assert_eq!(thin_to(&scene, Retention::default()).len(), 7);
    thin_to(&scene, ONLY_THE_LAST);
    assert_eq!(scene.parents(), [(0, None), (2, Some(0)), (4, Some(2)), (6, Some(4))]);
    for (number, files) in [(2, "ab"), (6, "abcdef"), (0, "")] {
        scene.rewind(number);
        assert_eq!(scene.files().concat(), files);
    }
}

#[test]
fn both_ends_of_a_destructive_step_outlast_other_checkpoints() {
    let scene = Scene::new();
    scene.steps(&["a", "b"]);
    scene.run("rm -rf data", || scene.write("gone", ""));
    scene.steps(&["c", "d"]);
    assert_eq!(thin_to(&scene, Retention { guard_days: 30, ..ONLY_THE_LAST }), [0, 2, 3, 5]);
    assert_eq!(thin_to(&scene, ONLY_THE_LAST), [0, 5]);
}

#[test]
fn a_checkpoint_that_is_labelled_after_planning_is_not_pruned() {
    let scene = Scene::new();
    scene.steps(&["a", "b", "c"]);
    scene.sandbox.set_retention(ONLY_THE_LAST).unwrap();
    let mut plans = plan_pruning(&scene.sandbox.engine).unwrap();
    assert_eq!(plans[0].removed.len(), 2);
    scene.sandbox.label(CheckpointNumber(1), "keep").unwrap();
    prune(&scene.sandbox.engine, &mut plans).unwrap();
    assert_eq!((scene.numbers(), plans[0].removed.len()), (vec![0, 1, 3], 1));
}

#[test]
fn the_first_checkpoint_and_head_cannot_be_removed_and_numbers_are_not_reused() {
    let scene = Scene::new();
    scene.steps(&["a", "b"]);
    scene.rewind(1);
    let remove =
        |number| remove_checkpoint(&scene.sandbox, CheckpointNumber(number)).map_err(|error| error.kind());
    assert_eq!([0, 1, 2].map(remove), [Err(ErrorKind::InUse), Err(ErrorKind::InUse), Ok(())]);
    scene.steps(&["c"]);
    assert_eq!(scene.numbers(), [0, 1, 3]);
}
