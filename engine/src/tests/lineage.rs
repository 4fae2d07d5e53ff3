//! How checkpoints descend from each other, and how a REF finds one.

use belay_base::error::ErrorKind;
use belay_base::ids::CheckpointNumber;
use belay_undo::request::Goal;
use belay_undo::steps::list_steps;
use jiff::tz::TimeZone;

use super::memory::Scene;

fn undone(scene: &Scene) -> Vec<bool> {
    let steps = list_steps(&scene.sandbox, &scene.sandbox.timeline().unwrap()).unwrap();
    steps.iter().map(|step| step.undone).collect()
}

#[test]
fn work_after_a_rewind_starts_a_branch_and_the_old_one_stays() {
    let scene = Scene::new();
    scene.steps(&["a", "b"]);
    scene.rewind(1);
    scene.steps(&["c"]);
    assert_eq!(scene.parents(), [(0, None), (1, Some(0)), (2, Some(1)), (3, Some(1))]);
    assert_eq!((scene.files().concat(), undone(&scene)), ("ac".to_owned(), vec![false, true, false]));
    scene.rewind(2);
    assert_eq!((scene.files().concat(), undone(&scene)), ("ab".to_owned(), vec![false, false, true]));
}

#[test]
fn a_rewind_saves_unsaved_work_and_redo_returns_to_it() {
    let scene = Scene::new();
    scene.steps(&["a"]);
    scene.write("unsaved", "mine");
    scene.rewind(0);
    assert_eq!((scene.files().len(), scene.numbers()), (0, vec![0, 1, 2]));
    scene.apply(Goal::Redo).unwrap();
    assert_eq!(scene.files(), ["a", "unsaved"]);
}

#[test]
fn a_ref_follows_parents_and_not_numbers() {
    let scene = Scene::new();
    scene.steps(&["a", "b"]);
    scene.rewind(1);
    scene.steps(&["c"]);
    scene.sandbox.label(CheckpointNumber(2), "tried b").unwrap();
    let find = |text| {
        scene
            .sandbox
            .resolve(text, &TimeZone::UTC)
            .map(|found| found.id.number().0)
            .map_err(|error| error.kind())
    };
    for (text, number) in [("@", 3), ("@~", 1), ("@~2", 0), ("2", 2), ("memo-ckpt-2", 2), ("tried b", 2)] {
        assert_eq!(find(text), Ok(number), "{text}");
    }
    for text in ["@~3", "4", "other-ckpt-1", "tried", "1999-01-01"] {
        assert_eq!(find(text), Err(ErrorKind::UnknownRef), "{text}");
    }
}
